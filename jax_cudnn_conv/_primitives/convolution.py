"""fprop, dgrad and wgrad, with their steps. Its JVP and transpose rules are in derivatives.py."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from .._lowering import gpu_path, lax_path, real_forms
from .._lowering.lax_steps import operands_in
from .._model.geometry import Role
from .._model.problem import Problem
from .._model.steps import operand_names
from . import batching, common, sharded


def input_names(problem: Problem) -> tuple[str, ...]:
    """`a` is x for a convolution and y for a transposed one. A wgrad's `w` is its dy."""
    return ("a", "w", *operand_names(problem.epilogue))


def convolve(problem: Problem, named: Mapping[str, Array]) -> list[Array]:
    """The result, then the saved value if the problem keeps it."""
    inputs = (named[name] for name in input_names(problem))
    return common.checkable(conv_p.bind(*inputs, problem=problem))


def make(problem: Problem, result: Role, operands: Mapping[Role, Array]) -> Array:
    """The one of x, w and y that the other two give."""
    bare = problem.making(result)
    return convolve(bare, dict(zip(("a", "w"), (operands[role] for role in bare.operands))))[0]


def _run(form: Callable[..., list[Array]], problem: Problem, *inputs: Array) -> list[Array]:
    named = dict(zip(input_names(problem), inputs))
    a, b = (named[name].astype(problem.dtype) for name in ("a", "w"))
    computed = problem if problem.wide else problem.storing(problem.result, problem.dtype)
    results = form(computed, a, b, operands_in(problem.epilogue, named))
    return [result.astype(problem.result_dtype) for result in results]


def _multiply(problem: Problem, a: Array, b: Array) -> Array:
    return conv_p.bind(a, b, problem=problem)[0]


def _on_gpu(*inputs: Array, problem: Problem, devices: int) -> list[Array]:
    if real_forms.has_real_form(problem):
        return _run(partial(real_forms.convolve, multiply=_multiply), problem, *inputs)
    if problem.lax_reason:
        return _run(partial(lax_path.convolve, on_gpu=True), problem, *inputs)
    return _run(partial(gpu_path.convolve, devices=devices), problem, *inputs)


def _elsewhere(*inputs: Array, problem: Problem) -> list[Array]:
    if problem.implementation == "cudnn":
        raise ValueError(common.NEEDS_GPU)
    if (engine := problem.options.engine(problem.op)) not in ("", "xla"):
        raise ValueError(
            f"the engine {engine!r} cannot run {problem.op} without an NVIDIA GPU. These can: xla"
        )
    return _run(lax_path.convolve, problem, *inputs)


conv_p = common.new_primitive("conv", on_gpu=_on_gpu, elsewhere=_elsewhere)
sharded.CONVOLUTIONS.add(conv_p)


@conv_p.def_abstract_eval
def _abstract_eval(a: ShapedArray, *_: ShapedArray, problem: Problem) -> list[ShapedArray]:
    return [common.shaped(a, problem.result_shape, problem.result_dtype)] * (1 + problem.keeps)


def _batch(size: int, inputs: Sequence[Array], axes: common.Axes, problem: Problem) -> list[Array]:
    g, names = problem.geometry, input_names(problem)
    if problem.op != "wgrad" and axes[1] is None:
        return batching.as_samples(conv_p, size, names, inputs, axes, problem)
    stacked = [batching.into_copies(size, array, axis) for array, axis in zip(inputs, axes)]
    results = conv_p.bind(*stacked, problem=problem.but(geometry=g.but(copies=size * g.copies)))
    return [batching.out_of_copies(size, g.copies, result) for result in results]


def _drop_unused(used: Sequence[bool], eqn: JaxprEqn) -> JaxprEqn:
    if used[-1]:
        return eqn
    problem = eqn.params["problem"].but(saved_at=None)
    return eqn.replace(outvars=eqn.outvars[:1], params={"problem": problem})


common.define_batching(conv_p, _batch)
common.define_pruning(conv_p, _drop_unused)
