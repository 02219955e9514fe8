"""A layer or RMS norm, and its two derivatives, each the other's transpose.

All take x, (copies, batch, *spatial, channels), and the steps' operands. The derivatives then take
the tangents that `moving` names, or dy.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from .._lowering import gpu_norm, lax_steps
from .._model.dtypes import widen
from .._model.norm import Norm
from .._model.steps import operand_names
from . import batching, common
from .common import Names


def normalise(norm: Norm, x: Array, operands: Sequence[Array]) -> Array:
    return common.checkable(norm_p.bind(x, *operands, norm=norm))[0]


def _names(norm: Norm) -> Names:
    return "x", *operand_names(norm.steps)


def _split(norm: Norm, inputs: Sequence[Any]) -> tuple[dict[str, Any], Sequence[Any]]:
    return dict(zip(_names(norm), inputs)), inputs[len(_names(norm)) :]


def _in_lax(*inputs: Array, norm: Norm) -> list[Array]:
    named, _ = _split(norm, inputs)
    z, spread = widen(named["x"]), norm.spread
    z = z - z.mean(-1, keepdims=True) if spread.centres else z
    bound = jnp.maximum if spread.clamps else jnp.add
    z = z * lax.rsqrt(bound((z * z).mean(-1, keepdims=True), spread.epsilon))
    operands = lax_steps.operands_in(norm.steps, named)
    return [lax_steps.values(norm.steps, z, operands)[-1].astype(norm.dtype)]


def _of_moving(norm: Norm, moving: Names, named: dict[str, Array], *values: Array) -> Array:
    return _in_lax(*(named | dict(zip(moving, values))).values(), norm=norm)[0]


def _tangent_in_lax(*inputs: Array, norm: Norm, moving: Names, **_: Any) -> list[Array]:
    named, dots = _split(norm, inputs)
    primals = [named[name] for name in moving]
    return [jax.jvp(partial(_of_moving, norm, moving, named), primals, list(dots))[1]]


def _backward_in_lax(*inputs: Array, norm: Norm, moving: Names) -> list[Array]:
    named, dy = _split(norm, inputs)
    primals = [named[name] for name in moving]
    return list(jax.vjp(partial(_of_moving, norm, moving, named), *primals)[1](*dy))


def _on_gpu(*inputs: Array, norm: Norm, devices: int) -> list[Array]:
    named, _ = _split(norm, inputs)
    if inputs[0].size == 0:
        return _in_lax(*inputs, norm=norm)
    return [gpu_norm.forward(norm, named.pop("x"), named, devices)]


def _backward_on_gpu(*inputs: Array, norm: Norm, moving: Names, devices: int) -> list[Array]:
    named, (dy,) = _split(norm, inputs)
    if dy.size == 0:
        return _backward_in_lax(*inputs, norm=norm, moving=moving)
    gradients = gpu_norm.backward(norm, named.pop("x"), named, dy, moving, devices)
    return [gradients[name] for name in moving]


norm_p = common.new_primitive("norm", on_gpu=_on_gpu, elsewhere=_in_lax)
tangent_p = common.new_primitive("norm_tangent", on_gpu=_tangent_in_lax, elsewhere=_tangent_in_lax)
backward_p = common.new_primitive(
    "norm_backward", on_gpu=_backward_on_gpu, elsewhere=_backward_in_lax
)


def _result_type(x: ShapedArray, *_: Any, norm: Norm, **__: Any) -> list[ShapedArray]:
    return [common.shaped(x, x.shape, norm.dtype)]


def _gradient_types(*inputs: ShapedArray, norm: Norm, moving: Names) -> list[ShapedArray]:
    named, (dy,) = _split(norm, inputs)
    return [common.shaped(dy, named[name].shape, named[name].dtype) for name in moving]


def _norm_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, norm: Norm) -> Any:
    dots = {name: dot for name, dot in zip(_names(norm), tangents) if not common.is_zero(dot)}
    tangent = tangent_p.bind(*primals, *dots.values(), norm=norm, moving=tuple(dots))
    return norm_p.bind(*primals, norm=norm), tangent


def _transpose(
    other: Any, cotangents: Sequence[Any], *inputs: Any, norm: Norm, moving: Names
) -> list[Any]:
    named, linear = _split(norm, inputs)
    given = map(ad.instantiate_zeros, cotangents)
    found = common.checkable(other.bind(*named.values(), *given, norm=norm, moving=moving))
    own = [one if ad.is_undefined_primal(x) else None for x, one in zip(linear, found)]
    return [*[None] * len(named), *own]


norm_p.def_abstract_eval(_result_type)
tangent_p.def_abstract_eval(_result_type)
backward_p.def_abstract_eval(_gradient_types)
ad.primitive_jvps[norm_p] = _norm_jvp
common.define_derivatives(
    tangent_p, partial(common.jvp_through, _tangent_in_lax), partial(_transpose, backward_p)
)
common.define_derivatives(
    backward_p, partial(common.jvp_through, _backward_in_lax), partial(_transpose, tangent_p)
)
for _primitive in (norm_p, tangent_p, backward_p):
    common.define_batching(_primitive, partial(batching.as_copies, _primitive))
