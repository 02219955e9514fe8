"""The two derivatives of y = activation(conv(a, w) + bias), each the other's transpose.

`a` is x for a convolution and y for a transposed one. Being primitives, they come through
`linear_transpose` whole, so the backward pass can still become one kernel after it. Their other
rules come from writing them out in parts. Operands are named by the parameter `names`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from .._lowering import gpu_path
from .._lowering.epilogue import per_channel
from .._model.activations import ACTIVATIONS, widen
from .._model.problem import Problem
from . import common
from .activation import activation_backward
from .convolution import conv_p, convolve, make

INPUTS = ("a", "w", "bias")
Names = tuple[str, ...]


def convolve_saveably(problem: Problem, *operands: Any) -> list[Array]:
    """The forward pass under differentiation, named for `jax.checkpoint`'s policies."""
    return [checkpoint_name(result, "jax_cudnn_conv") for result in convolve(problem, *operands)]


def residuals(problem: Problem, wanted: Sequence[str], known: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a, w, bias and saved that the derivatives for the `wanted` inputs need.

    An activation without `saved` has its pre-activation recomputed.
    """
    recompute = problem.activation != "identity" and "saved" not in known
    needed = {
        "saved": problem.activation != "identity",
        "a": recompute or "w" in wanted,
        "w": recompute or "a" in wanted,
        "bias": recompute,
    }
    return {name: known[name] for name in needed if needed[name] and known.get(name) is not None}


def backward(
    problem: Problem, wanted: Names, dy: Array, kept: Mapping[str, Array]
) -> dict[str, Array]:
    gradients = backward_p.bind(
        dy, *kept.values(), problem=problem, names=("dy", *kept), wanted=wanted
    )
    return dict(zip(wanted, gradients))


def tangent(problem: Problem, dots: Mapping[str, Array], kept: Mapping[str, Array]) -> Array:
    names = (*(f"{name}_dot" for name in dots), *kept)
    return tangent_p.bind(*dots.values(), *kept.values(), problem=problem, names=names)[0]


def _saved(problem: Problem, named: Mapping[str, Array]) -> Array | None:
    if problem.activation == "identity" or "saved" in named:
        return named.get("saved")
    return convolve(problem.making(problem.result), named["a"], named["w"], named.get("bias"))[0]


def _backward_in_parts(
    *operands: Array, problem: Problem, names: Names, wanted: Names
) -> list[Array]:
    named = dict(zip(names, operands))
    dz, dbias = activation_backward(
        named["dy"],
        _saved(problem, named),
        problem.activation,
        "bias" in wanted,
        problem.implementation,
    )
    a, w = problem.operands
    gradients = {"bias": dbias}
    if "a" in wanted:
        gradients["a"] = make(problem, a, {problem.result: dz, w: named["w"]})
    if "w" in wanted:
        gradients["w"] = make(problem, w, {problem.result: dz, a: named["a"]})
    return [gradients[name] for name in wanted]  # type: ignore[misc]


def _backward_on_gpu(
    *operands: Array, problem: Problem, names: Names, wanted: Names, devices: int
) -> list[Array]:
    if wanted[:2] == ("a", "w"):
        named = dict(zip(names, operands))
        if results := gpu_path.one_pass_backward(problem, named, "bias" in wanted, devices=devices):
            return results
    return _backward_in_parts(*operands, problem=problem, names=names, wanted=wanted)


def _tangent_in_parts(*operands: Array, problem: Problem, names: Names, **_: Any) -> list[Array]:
    named = dict(zip(names, operands))
    bare = problem.making(problem.result)
    terms = [
        widen(convolve(bare, named[a], named[w])[0])
        for a, w in (("a_dot", "w"), ("a", "w_dot"))
        if a in named and w in named
    ]
    if "bias_dot" in named:
        result = jax.ShapeDtypeStruct(problem.geometry.shape(problem.result), problem.dtype)
        terms.append(jnp.broadcast_to(per_channel(widen(named["bias_dot"]), result), result.shape))
    total = sum(terms[1:], terms[0])
    if (saved := _saved(problem, named)) is not None:
        total = ACTIVATIONS[problem.activation].gradient(total, widen(saved))
    return [total.astype(problem.dtype)]


backward_p = common.new_primitive("backward", on_gpu=_backward_on_gpu, elsewhere=_backward_in_parts)
tangent_p = common.new_primitive("tangent", on_gpu=_tangent_in_parts, elsewhere=_tangent_in_parts)


@backward_p.def_abstract_eval
def _backward_types(dy: ShapedArray, *_: Any, problem: Problem, names: Names, wanted: Names) -> Any:
    g = problem.geometry
    shapes = {
        "a": g.shape(problem.operands[0]),
        "w": g.shape("w"),
        "bias": (g.copies, dy.shape[-1]),
    }
    return [common.shaped(dy, shapes[name]) for name in wanted]


@tangent_p.def_abstract_eval
def _tangent_types(*operands: ShapedArray, problem: Problem, names: Names) -> Any:
    return [common.shaped(operands[0], problem.geometry.shape(problem.result))]


def _transpose_backward(
    cotangents: Sequence[Any], *operands: Any, problem: Problem, names: Names, wanted: Names
) -> list[Any]:
    if any(ad.is_undefined_primal(operand) for operand in operands[1:]):
        raise ValueError("a convolution's backward pass can be transposed in its cotangent only")
    dots = {name: dot for name, dot in zip(wanted, cotangents) if not common.is_zero(dot)}
    kept = residuals(problem, tuple(dots), dict(zip(names, operands)))
    return [tangent(problem, dots, kept) if dots else None] + [None] * (len(names) - 1)


def _transpose_tangent(
    cotangents: Sequence[Any], *operands: Any, problem: Problem, names: Names
) -> list[Any]:
    named = dict(zip(names, operands))
    wanted = tuple(name for name in INPUTS if ad.is_undefined_primal(named.get(f"{name}_dot")))
    if common.is_zero(cotangents[0]):
        return [None] * len(names)
    gradients = backward(problem, wanted, cotangents[0], residuals(problem, wanted, named))
    return [gradients.get(name[:-4]) if name.endswith("_dot") else None for name in names]


def _batch_backward(size: int, operands: Sequence[Array], axes: common.Axes, **params: Any) -> Any:
    return jax.vmap(partial(_backward_in_parts, **params), tuple(axes))(*operands)


def _batch_tangent(
    size: int, operands: Sequence[Array], axes: common.Axes, problem: Problem, names: Names
) -> list[Array]:
    # Mapping over samples leaves it one tangent, whose transpose is then the batched backward pass.
    if any((axis is None) == (name in ("a", "a_dot", "saved")) for name, axis in zip(names, axes)):
        in_parts = partial(_tangent_in_parts, problem=problem, names=names)
        return jax.vmap(in_parts, tuple(axes))(*operands)
    g = problem.geometry
    folded = [x if axis is None else common.into_batch(x, axis) for x, axis in zip(operands, axes)]
    wider = problem.but(geometry=g.but(batch=size * g.batch))
    return [
        common.out_of_batch(size, g.batch, *tangent_p.bind(*folded, problem=wider, names=names))
    ]


def _drop_unused_gradients(used: Sequence[bool], eqn: JaxprEqn) -> JaxprEqn:
    wanted = tuple(name for name, use in zip(eqn.params["wanted"], used) if use)
    named = dict(zip(eqn.params["names"], eqn.invars))
    needed = {"dy", *residuals(eqn.params["problem"], wanted, named)}
    names = tuple(name for name in named if name in needed)
    return eqn.replace(
        invars=[named[name] for name in names],
        outvars=[var for var, use in zip(eqn.outvars, used) if use],
        params=eqn.params | {"names": names, "wanted": wanted},
    )


def _conv_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, problem: Problem) -> Any:
    dots = {name: dot for name, dot in zip(INPUTS, tangents) if not common.is_zero(dot)}
    known = dict(zip(INPUTS, primals))
    if problem.op == "wgrad":
        pairs = [(dots.get("a"), known["w"]), (known["a"], dots.get("w"))]
        terms = [convolve(problem, a, b)[0] for a, b in pairs if a is not None and b is not None]
        return convolve(problem, *primals), [sum(terms[1:], terms[0])]
    keep = problem.keep_preactivation or ACTIVATIONS[problem.activation].saves_preactivation
    results = convolve_saveably(problem.but(keep_preactivation=keep), *primals)
    known["saved"] = results[-1]
    stages = [problem.but(keep_preactivation=False), problem.making(problem.result)]
    count = 1 + problem.keep_preactivation
    return results[:count], [
        tangent(p, dots, residuals(p, tuple(dots), known)) for p in stages[:count]
    ]


ad.primitive_jvps[conv_p] = _conv_jvp
ad.primitive_jvps[backward_p] = partial(common.jvp_through, _backward_in_parts)
ad.primitive_jvps[tangent_p] = partial(common.jvp_through, _tangent_in_parts)
ad.primitive_transposes[backward_p] = _transpose_backward
ad.primitive_transposes[tangent_p] = _transpose_tangent
common.define_batching(backward_p, _batch_backward)
common.define_batching(tangent_p, _batch_tangent)
common.define_pruning(backward_p, _drop_unused_gradients)
