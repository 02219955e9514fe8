"""The two derivatives of y = epilogue(conv(prologue(a), w)), each the other's transpose.

Being primitives, they come through `linear_transpose` whole, so the backward pass can still become
one kernel after it. Their other rules come from parts.py. Operands are named by the parameter
`names`. With a junction, the tangent of `a` is a second result, whose cotangent is "carried".
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from .._lowering import gpu_backward
from .._lowering.fusing import BIAS, fuses_junction, one_pass_takes
from .._model.dtypes import GPU_DTYPES
from .._model.kinds import AFFINE
from .._model.problem import Junction, Problem
from .._model.steps import Derivative, only_adds, operand_name
from . import batching, common, parts
from .common import DOT, Names
from .convolution import conv_p, convolve, input_names, make
from .parts import Named, residuals


def saveable(results: Sequence[Array]) -> list[Array]:
    """Names those of the forward pass under differentiation, for `jax.checkpoint`'s policies."""
    return [checkpoint_name(result, "jax_cudnn_conv") for result in results]


def backward(problem: Problem, wanted: Names, dy: Array, kept: Named) -> dict[str, Array]:
    gradients = backward_p.bind(
        dy, *kept.values(), problem=problem, names=("dy", *kept), wanted=wanted
    )
    return dict(zip(wanted, common.checkable(gradients)))


def tangents_of(problem: Problem, dots: Named, known: Mapping[str, Any]) -> list[Array]:
    """Of the result and, if the problem has a junction and `a` moves, of the `a` passed on."""
    problem = problem if "a" in dots else problem.but(junction=None)
    kept = residuals(problem, dots, known)
    names = (*(name + DOT for name in dots), *kept)
    return tangent_p.bind(*dots.values(), *kept.values(), problem=problem, names=names)


def _backward_in_parts(
    *operands: Array, problem: Problem, names: Names, wanted: Names
) -> list[Array]:
    named = dict(zip(names, operands))
    gradients = parts.through_epilogue(problem, wanted, named)
    gradients |= parts.through_product(problem, wanted, gradients.get("z"), named, fused=False)
    return [gradients[name] for name in wanted]


def _backward_on_gpu(
    *operands: Array, problem: Problem, names: Names, wanted: Names, devices: int
) -> list[Array]:
    named = dict(zip(names, operands))
    if problem.dtype.name in GPU_DTYPES and problem.lax_reason and not problem.options.engines:
        # Our pass for the steps would force its layout on lax's convolutions.
        problem = problem.but(implementation="xla", declined=problem.lax_reason)
    if problem.junction and not fuses_junction(problem):
        alone = problem.but(junction=None)
        found = _backward_on_gpu(
            *operands, problem=alone, names=names, wanted=wanted, devices=devices
        )
        gradients = dict(zip(wanted, found))
        gradients["a"] = parts.joined(problem, gradients["a"], named)
    elif not (gradients := _in_one_pass(problem, wanted, named, devices)):
        gradients = parts.through_epilogue(problem, wanted, named)
        dz: Any = gradients.get("z")
        if problem.epilogue and {"a", "w"} <= set(wanted):
            rest = {"dy": dz} | {n: named[n] for n in ("a", "w", "carried") if n in named}
            gradients |= _in_one_pass(problem.until(0), ("a", "w"), rest, devices)
        left = set(wanted) - set(gradients)
        gradients |= parts.through_product(problem, left, dz, named, fused=True)
    return [gradients[name] for name in wanted]


def _in_one_pass(problem: Problem, wanted: Names, named: Named, devices: int) -> dict[str, Array]:
    """Empty if there is no such call."""
    if not one_pass_takes(problem, wanted):
        return {}
    derivative = Derivative(problem.epilogue, wanted)
    given = {operand_name(i): named["dy"] for i in derivative.of_operands if derivative.is_dy(i)}
    bias_dtype = problem.epilogue[0].dtype if BIAS in set(wanted) - set(given) else None
    rounded = {name: named[name] for name in named if problem.carries or name != "carried"}
    if "a" in wanted:
        rounded["w"] = named["w"].astype(problem.dtype)
    elif "w" in named or (bias_dtype is None and only_adds(problem.epilogue)):
        return {}  # The saved value must be made again, or the wgrad has nothing to take on.
    gradients = gpu_backward.one_pass_backward(problem, rounded, bias_dtype, devices=devices)
    if not gradients:
        return {}
    gradients |= given
    return {name: gradients[name].astype(_input_type(problem, name)[1]) for name in wanted}


def _tangent_in_parts(*operands: Array, problem: Problem, names: Names, **_: Any) -> list[Array]:
    named = dict(zip(names, operands))
    dots = {name.removesuffix(DOT): named[name] for name in names if name.endswith(DOT)}
    if not problem.junction:
        return [parts.tangent(problem, dots, named)]
    dots["a"] = parts.through_junction(problem, dots["a"], named)
    return [parts.tangent(problem, dots, named), dots["a"]]


backward_p = common.new_primitive("backward", on_gpu=_backward_on_gpu, elsewhere=_backward_in_parts)
tangent_p = common.new_primitive("tangent", on_gpu=_tangent_in_parts, elsewhere=_tangent_in_parts)


def _input_type(problem: Problem, name: str) -> tuple[Any, Any]:
    for i, step in enumerate(problem.epilogue):
        if name == operand_name(i):
            return step.operand_shape(problem.result_shape), step.dtype
    role = problem.operands[name == "w"]
    return problem.geometry.shape(role), problem.dtype_of(role)


@backward_p.def_abstract_eval
def _backward_types(dy: ShapedArray, *_: Any, problem: Problem, names: Names, wanted: Names) -> Any:
    return [common.shaped(dy, *_input_type(problem, name)) for name in wanted]


@tangent_p.def_abstract_eval
def _tangent_types(*operands: ShapedArray, problem: Problem, names: Names) -> Any:
    types = [(problem.result_shape, problem.result_dtype), _input_type(problem, "a")]
    return [common.shaped(operands[0], *one) for one in types[: 1 + bool(problem.junction)]]


def _transpose_backward(
    cotangents: Sequence[Any], *operands: Any, problem: Problem, names: Names, wanted: Names
) -> list[Any]:
    named = dict(zip(names, operands))
    linear = [name for name in names if name in ("dy", "carried")]
    if {name for name in names if ad.is_undefined_primal(named[name])} - set(linear):
        raise ValueError("a convolution's backward pass can be transposed in its cotangent only")
    dots = {name: dot for name, dot in zip(wanted, cotangents) if not common.is_zero(dot)}
    found = dict(zip(linear, tangents_of(problem, dots, named))) if dots else {}
    return [found.get(name) if ad.is_undefined_primal(named[name]) else None for name in names]


def _transpose_tangent(
    cotangents: Sequence[Any], *operands: Any, problem: Problem, names: Names
) -> list[Any]:
    named = dict(zip(names, operands))
    wanted = tuple(n for n in input_names(problem) if ad.is_undefined_primal(named.get(n + DOT)))
    dy, *passed = cotangents
    carried = [one for one in passed if "a" in wanted and not common.is_zero(one)]
    if common.is_zero(dy):
        gradients = {"a": parts.through_junction(problem, carried[0], named)} if carried else {}
    else:
        kept = residuals(problem, wanted, named)
        kept |= zip(["carried"], carried)
        joins = carried or ("a" in wanted and problem.made_by)
        junction = Junction(bool(carried), problem.made_by) if joins else None
        gradients = backward(problem.but(junction=junction), wanted, dy, kept)
    return [gradients.get(n.removesuffix(DOT)) if n.endswith(DOT) else None for n in names]


def _transpose_conv(cotangents: Sequence[Any], *operands: Any, problem: Problem) -> list[Any]:
    named = dict(zip(input_names(problem), operands))
    wanted = tuple(name for name in named if ad.is_undefined_primal(named[name]))
    affine = not problem.prologue and all(step.kind in AFFINE for step in problem.epilogue)
    problem = problem.but(saved_at=0 if Derivative(problem.epilogue, wanted).values_read else None)
    if not affine or set(wanted) & set(kept := residuals(problem, wanted, named)):
        raise ValueError(
            "a convolution can be transposed only in what it is linear in: with no activation, "
            "and not in two factors of one product"
        )
    if common.is_zero(cotangents[0]):
        return [None] * len(named)
    if problem.epilogue:
        return list(map(backward(problem, wanted, cotangents[0], kept).get, named))
    known = {problem.result: cotangents[0], **dict(zip(problem.operands, operands))}
    return [
        make(problem.for_gradients(), role, known).astype(named[name].aval.dtype)
        if name in wanted
        else None
        for name, role in zip(named, problem.operands)
    ]


def _batch_backward(size: int, operands: Sequence[Array], axes: common.Axes, **params: Any) -> Any:
    return jax.vmap(partial(_backward_in_parts, **params), tuple(axes))(*operands)


def _batch_tangent(
    size: int, operands: Sequence[Array], axes: common.Axes, problem: Problem, names: Names
) -> Sequence[Array | common.Unmapped]:
    # Mapping over samples leaves it one tangent, whose transpose is then the batched backward pass.
    axis_of = dict(zip(names, axes))
    by_sample = all(axis_of.get(name, 0) is not None for name in ("a", "a_dot", "saved"))
    copies = any(axis_of.get(name) is not None for name in ("w", "w_dot"))
    if copies or not by_sample:
        in_parts = partial(_tangent_in_parts, problem=problem, names=names)
        # JAX expects a tangent that is passed on to be mapped only if its primal is.
        if problem.junction and axis_of["a_dot"] is None and axis_of.get("a") is None:
            total, passed = jax.vmap(lambda *x: tuple(in_parts(*x)), tuple(axes), (0, None))(
                *operands
            )
            return [total, common.Unmapped(passed)]
        return jax.vmap(in_parts, tuple(axes))(*operands)
    return batching.as_samples(tangent_p, size, names, operands, axes, problem, names=names)


def _drop_unused_gradients(used: Sequence[bool], eqn: JaxprEqn) -> JaxprEqn:
    wanted = tuple(name for name, use in zip(eqn.params["wanted"], used) if use)
    problem = eqn.params["problem"]
    problem = problem if "a" in wanted else problem.but(junction=None)
    kept = residuals(problem, wanted, dict.fromkeys(eqn.params["names"]))
    names = ("dy", *kept, *["carried"] * problem.carries)
    return common.with_only(
        eqn.replace(params=eqn.params | {"problem": problem}), used, names, wanted
    )


def _conv_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, problem: Problem) -> Any:
    named = dict(zip(input_names(problem), primals))
    dots = {name: dot for name, dot in zip(named, tangents) if not common.is_zero(dot)}
    if problem.op == "wgrad":
        terms = [convolve(problem, named | {name: dot})[0] for name, dot in dots.items()]
        return convolve(problem, named), [sum(terms[1:], terms[0])]
    stages = [problem.until(len(problem.epilogue))]
    if problem.saved_at is not None and problem.keeps:
        stages.append(problem.until(problem.saved_at))
    else:
        problem = problem.but(saved_at=Derivative(problem.epilogue, dots).saved_at)
    results = saveable(convolve(problem, named))
    known = {problem.saved_at: results[-1], len(problem.epilogue): results[0]}

    def of_stage(stage: Problem, result: Array) -> Any:
        own = {name: dots[name] for name in input_names(stage) if name in dots}
        if not own:
            return ad.Zero(jax.typeof(result).to_tangent_aval())
        at = Derivative(stage.epilogue, own).saved_at
        if at is not None and at not in known:
            known[at] = convolve(stage.until(at), named)[0]
        return tangents_of(stage.but(saved_at=at), own, named | {"saved": known.get(at)})[0]

    return results[: len(stages)], list(map(of_stage, stages, results))


common.define_derivatives(conv_p, _conv_jvp, _transpose_conv)
common.define_derivatives(
    backward_p, partial(common.jvp_through, _backward_in_parts), _transpose_backward
)
common.define_derivatives(
    tangent_p, partial(common.jvp_through, _tangent_in_parts), _transpose_tangent
)
common.define_batching(backward_p, _batch_backward)
common.define_batching(tangent_p, _batch_tangent)
common.define_pruning(backward_p, _drop_unused_gradients)
