"""fprop, dgrad and wgrad, the first two with an optional bias and activation.

Its JVP rule is in derivatives.py.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from .._lowering import gpu_path, lax_path
from .._model.geometry import Role
from .._model.problem import Problem
from . import common


def convolve(problem: Problem, a: Array, b: Array, bias: Array | None = None) -> list[Array]:
    """The result, then the pre-activation if the problem keeps it."""
    return conv_p.bind(a, b, *([] if bias is None else [bias]), problem=problem)


def make(problem: Problem, result: Role, operands: dict[Role, Array]) -> Array:
    """The one of x, w and y that the other two give."""
    bare = problem.making(result)
    return convolve(bare, *(operands[role] for role in bare.operands))[0]


def _on_gpu(*operands: Array, problem: Problem, devices: int) -> list[Array]:
    if problem.lax_reason:
        return lax_path.convolve(problem, *operands, widen=False)
    return gpu_path.convolve(problem, *operands, devices=devices)


def _elsewhere(*operands: Array, problem: Problem) -> list[Array]:
    if problem.implementation == "cudnn":
        raise ValueError(common.NEEDS_GPU)
    if (engine := problem.options.engine(problem.op)) not in ("", "xla"):
        raise ValueError(
            f"the engine {engine!r} cannot run {problem.op} without an NVIDIA GPU. These can: xla"
        )
    return lax_path.convolve(problem, *operands)


conv_p = common.new_primitive("conv", on_gpu=_on_gpu, elsewhere=_elsewhere)


@conv_p.def_abstract_eval
def _abstract_eval(*operands: ShapedArray, problem: Problem) -> list[ShapedArray]:
    result = common.shaped(operands[0], problem.geometry.shape(problem.result))
    return [result] * (1 + problem.keep_preactivation)


def _transpose(cotangents: Sequence[Any], *operands: Any, problem: Problem) -> list[Any]:
    unknown = [ad.is_undefined_primal(operand) for operand in operands]
    if len(operands) > 2 or problem.activation != "identity" or all(unknown):
        raise ValueError(
            "a convolution can be transposed in one operand only, and with no bias or activation"
        )
    if common.is_zero(cotangents[0]):
        return [None, None]
    known = {problem.result: cotangents[0], **dict(zip(problem.operands, operands))}
    return [make(problem, role, known) if u else None for role, u in zip(problem.operands, unknown)]


def _batch(
    size: int, operands: Sequence[Array], axes: common.Axes, problem: Problem
) -> list[Array]:
    g = problem.geometry
    first, *others = axes
    if problem.op != "wgrad" and first is not None and all(axis is None for axis in others):
        wider = problem.but(geometry=g.but(batch=size * g.batch))
        results = convolve(wider, common.into_batch(operands[0], first), *operands[1:])
        return [common.out_of_batch(size, g.batch, result) for result in results]
    stacked = [common.into_copies(size, operand, axis) for operand, axis in zip(operands, axes)]
    results = convolve(problem.but(geometry=g.but(copies=size * g.copies)), *stacked)
    return [common.out_of_copies(size, g.copies, result) for result in results]


def _drop_unused(used: Sequence[bool], eqn: JaxprEqn) -> JaxprEqn:
    if used[-1]:
        return eqn
    problem = eqn.params["problem"].but(keep_preactivation=False)
    return eqn.replace(outvars=eqn.outvars[:1], params={"problem": problem})


ad.primitive_transposes[conv_p] = _transpose
common.define_batching(conv_p, _batch)
common.define_pruning(conv_p, _drop_unused)
