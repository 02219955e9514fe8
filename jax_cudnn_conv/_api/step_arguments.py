"""Checks the arguments that name steps: activations, gates, biases, scales and residuals."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._model.geometry import Shape
from .._model.kinds import ACTIVATIONS, can_fuse
from . import arguments as check
from .applied import Applied
from .call import Layout

Function = Callable[[Array], Array]  # An `Applied` is one that can be fused.
ActivationLike = str | tuple[str, Any] | Function | None
GateLike = tuple[ActivationLike, ActivationLike] | None

_OTHER_NAMES = {
    "identity": "identity",
    "linear": "identity",
    "logistic": "sigmoid",
    "swish": "silu",
    "gelutanh": "gelu",
    "exactgelu": "gelu_exact",
    "hardsilu": "hard_swish",
}
_OTHER_FUNCTIONS = ((jnp.tanh, "tanh"), (lax.tanh, "tanh"), (lax.logistic, "sigmoid"))


def by_channel(name: str, value: Any, layout: Layout, shape: Shape) -> Array:
    """A value for each channel or (sample, channel), with the axes of an array of this shape."""
    array = check.array(name, value)
    batch, *spatial, channels = layout.sizes(shape)
    for samples, plain in ((1, (channels,)), (batch, (batch, channels))):
        sizes = (samples, *[1] * len(spatial), channels)
        if array.shape == plain:
            return layout.leave(jnp.reshape(array, sizes), 1)
        if array.shape == layout.shape(sizes):
            return array
    side = "input" if name.startswith("input_") else "output"
    raise ValueError(
        f"{name} must have shape ({channels},), one for each {side} channel, or "
        f"({batch}, {channels}), one for each sample too, got {array.shape}"
    )


def residual(value: Any, shape: Shape) -> Array:
    array = check.array("residual", value)
    if array.shape != shape:
        raise ValueError(f"residual must have the result's shape {shape}, got {array.shape}")
    return array


def activation(name: str, value: Any, layout: Layout, shape: Shape) -> list[Function]:
    """None or one, for an array of this shape."""
    if value is None or value is jax.nn.identity:
        return []
    if callable(value):
        return [_recognised(value) or value]
    spelling, *given = value if isinstance(value, tuple | list) and len(value) == 2 else (value,)
    if not isinstance(spelling, str):
        raise TypeError(
            f"{name} must be a name, a function or None, or a pair such as ('leaky_relu', 0.2), "
            f"got {value!r}"
        )
    kind = _kind(name, spelling)
    row = ACTIVATIONS.get(kind)
    if row and row.operand_gradient:
        if not given:
            raise ValueError(f"{name}={kind!r} needs its parameter: pass ({kind!r}, alpha)")
        label, parameter = f"{name}'s parameter", given[0]
        if _is_number(parameter) or check.array(label, parameter).ndim == 0:
            return [Applied(kind, operand=jnp.reshape(parameter, (1,) * len(shape)))]
        return [Applied(kind, operand=by_channel(label, parameter, layout, shape))]
    if not (row and row.constant):
        if given:
            raise ValueError(f"{name}={kind!r} takes no parameter, got {value!r}")
        return [Applied(kind)] if row else []
    keyword, constant = row.constant[0], given[0] if given else row.constant[1]
    if not _is_number(constant):
        raise TypeError(f"{name}'s {keyword} must be a static number, got {constant!r}")
    if can_fuse(kind, float(constant)):
        return [Applied(kind, float(constant))]
    return [partial(row.function, **{keyword: constant})]


def gate(value: Any, layout: Layout, shape: Shape) -> list[list[Function]]:
    """The activation of each half of an array of this shape, or nothing."""
    if value is None:
        return []
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError(
            "gate must be None or an activation for each half of the channels, such as "
            f"('tanh', 'sigmoid'), or (None, 'sigmoid') for a GLU, got {value!r}"
        )
    *pixels, channels = layout.sizes(shape)
    if channels % 2:
        raise ValueError(f"gate needs an even number of output channels, got {channels}")
    half = layout.shape((*pixels, channels // 2))
    return [activation(f"gate[{i}]", one, layout, half) for i, one in enumerate(value)]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _kind(name: str, spelling: str) -> str:
    kinds = {kind.replace("_", ""): kind for kind in ACTIVATIONS} | _OTHER_NAMES
    if (kind := kinds.get(re.sub(r"[-_\s]", "", spelling.lower()))) is None:
        raise ValueError(
            f"{name} must be one of {('identity', *ACTIVATIONS)}, a function or None, "
            f"got {spelling!r}"
        )
    return kind


def _unwrapped(function: Any) -> tuple[Any, Mapping[str, Any]]:
    by_keyword = isinstance(function, partial) and not function.args
    return (function.func, function.keywords) if by_keyword else (function, {})


def _recognised(value: Function) -> Applied | None:
    """A row's own function, or a `functools.partial` of it."""
    function, keywords = _unwrapped(value)
    for other, kind in _OTHER_FUNCTIONS:
        if value is other:
            return Applied(kind)
    for kind, row in ACTIVATIONS.items():
        own, fixed = _unwrapped(row.function)
        if function is not own or row.operand_gradient:
            continue
        _, *parameters = inspect.signature(own).parameters.values()
        defaults = {parameter.name: parameter.default for parameter in parameters}
        given, expected = defaults | dict(keywords), defaults | dict(fixed)
        constant = given.pop(row.constant[0]) if row.constant else 0.0
        same = all(name in expected and expected[name] is given[name] for name in given)
        if same and _is_number(constant) and can_fuse(kind, float(constant)):
            return Applied(kind, float(constant))
    return None
