"""The kinds of step that can be fused. Each row has a functor in cuda/steps/kinds.cuh."""

from collections.abc import Callable
from functools import partial
from math import pi, sqrt
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_GELU_LINEAR = 2 * sqrt(2 / pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
_SNAKE_EPSILON = 1e-9


class Kind(NamedTuple):
    """A function of z, or of z and p, where p is the step's operand or its constant."""

    function: Callable[..., Array]
    # (dy, value, p) -> dz, where the value is the one that `reads` names.
    gradient: Callable[[Array, Any, Any], Array]
    reads: Literal["input", "output", None]
    # For a kind with an operand: (dy, z, p) -> its gradient at each position, before any sum.
    operand_gradient: Callable[[Array, Any, Any], Array] | None = None
    # For a kind with a constant: its keyword in `function`, and its default.
    constant: tuple[str, float] | None = None
    # Whether a positive constant lets the output stand for the input.
    keeps_sign: bool = False
    # Only then may a kernel apply it to its padding too, as a prologue.
    keeps_zero: bool = True


def _silu_gradient(dy: Array, z: Array, _: Any) -> Array:
    s = jax.nn.sigmoid(z)
    return dy * (s + z * (s * (1 - s)))


def _gelu_gradient(dy: Array, z: Array, _: Any) -> Array:
    s = jax.nn.sigmoid(z * (_GELU_LINEAR + _GELU_CUBIC * z * z))
    return dy * (s + z * (s * (1 - s)) * (_GELU_LINEAR + 3 * _GELU_CUBIC * z * z))


def _exact_gelu_gradient(dy: Array, z: Array, _: Any) -> Array:
    return dy * (lax.erfc(-z * sqrt(0.5)) / 2 + z * jnp.exp(-z * z / 2) / sqrt(2 * pi))


def _hard_swish_gradient(dy: Array, z: Array, _: Any) -> Array:
    return dy * jnp.where(z <= -3, 0, jnp.where(z >= 3, 1, z / 3 + 0.5))


def _mish_gradient(dy: Array, z: Array, _: Any) -> Array:
    t = jnp.tanh(jax.nn.softplus(z))
    return dy * (t + z * ((1 - t) * (1 + t)) * jax.nn.sigmoid(z))


def _leaky_gradient(dy: Array, z: Array, slope: Any) -> Array:
    return jnp.where(z >= 0, dy, slope * dy)


def _maximum_gradient(dy: Array, z: Array, slope: float) -> Array:
    """Of the greater of z and slope * z. As in lax, they share a tie."""
    above, below = max(1.0, slope), min(1.0, slope)
    at_tie = jnp.where(z == 0, (1 + slope) / 2 * dy, 0)
    return jnp.where(z > 0, above * dy, jnp.where(z < 0, below * dy, at_tie))


def _snake(z: Array, alpha: Array) -> Array:
    return z + jnp.sin(alpha * z) ** 2 / (alpha + _SNAKE_EPSILON)


def _snake_gradient(dy: Array, z: Array, alpha: Array) -> Array:
    return dy * (1 + jnp.sin(2 * alpha * z) * (alpha / (alpha + _SNAKE_EPSILON)))


def _snake_alpha_gradient(dy: Array, z: Array, alpha: Array) -> Array:
    inverse = 1 / (alpha + _SNAKE_EPSILON)
    return dy * (z * jnp.sin(2 * alpha * z) - jnp.sin(alpha * z) ** 2 * inverse) * inverse


AFFINE = {
    "add": Kind(jnp.add, lambda dy, _, p: dy, None, lambda dy, z, p: dy),
    "scale": Kind(jnp.multiply, lambda dy, _, p: dy * p, None, lambda dy, z, p: dy * z),
}

ACTIVATIONS = {
    "sigmoid": Kind(
        jax.nn.sigmoid, lambda dy, y, _: dy * (y * (1 - y)), "output", keeps_zero=False
    ),
    "relu": Kind(jax.nn.relu, lambda dy, y, _: jnp.where(y > 0, dy, 0), "output"),
    "tanh": Kind(jax.nn.tanh, lambda dy, y, _: dy * ((1 - y) * (1 + y)), "output"),
    "silu": Kind(jax.nn.silu, _silu_gradient, "input"),
    "gelu": Kind(jax.nn.gelu, _gelu_gradient, "input"),
    "gelu_exact": Kind(partial(jax.nn.gelu, approximate=False), _exact_gelu_gradient, "input"),
    "leaky_relu": Kind(
        jax.nn.leaky_relu,
        _leaky_gradient,
        "input",
        constant=("negative_slope", 0.01),
        keeps_sign=True,
    ),
    "elu": Kind(
        jax.nn.elu,
        lambda dy, y, alpha: jnp.where(y > 0, dy, dy * (y + alpha)),
        "output",
        constant=("alpha", 1.0),
    ),
    "relu6": Kind(jax.nn.relu6, lambda dy, y, _: jnp.where((y > 0) & (y < 6), dy, 0), "output"),
    "hard_sigmoid": Kind(
        jax.nn.hard_sigmoid,
        # Divided last: XLA would fold the factor into a float64 convolution as a float32.
        lambda dy, y, _: jnp.where((y > 0) & (y < 1), dy, 0) / 6,
        "output",
        keeps_zero=False,
    ),
    "hard_swish": Kind(jax.nn.hard_swish, _hard_swish_gradient, "input"),
    "softplus": Kind(
        jax.nn.softplus, lambda dy, y, _: dy * -jnp.expm1(-y), "output", keeps_zero=False
    ),
    "mish": Kind(jax.nn.mish, _mish_gradient, "input"),
    "snake": Kind(_snake, _snake_gradient, "input", _snake_alpha_gradient),
    "prelu": Kind(
        jax.nn.leaky_relu, _leaky_gradient, "input", lambda dy, z, _: jnp.where(z >= 0, 0, dy * z)
    ),
    # Relu and leaky relu as people write them by hand, which have other slopes at 0.
    "maximum": Kind(
        lambda z: jnp.maximum(z, 0), lambda dy, z, _: _maximum_gradient(dy, z, 0.0), "input"
    ),
    "leaky_maximum": Kind(
        lambda z, negative_slope: jnp.maximum(z, negative_slope * z),
        _maximum_gradient,
        "input",
        constant=("negative_slope", 0.01),
        keeps_sign=True,
    ),
    "strict_leaky_relu": Kind(
        lambda z, negative_slope: jnp.where(z > 0, z, negative_slope * z),
        lambda dy, z, slope: jnp.where(z > 0, dy, slope * dy),
        "input",
        constant=("negative_slope", 0.01),
        keeps_sign=True,
    ),
}

KINDS = AFFINE | ACTIVATIONS | {"square": Kind(jnp.square, lambda dy, z, _: dy * (2 * z), "input")}


def can_fuse(kind: str, constant: float) -> bool:
    """A derivative that is read from the output needs the constant to keep the input's sign."""
    row = KINDS[kind]
    finite = abs(constant) < float(jnp.finfo(jnp.float32).max)
    return row.constant is None or (finite and (row.reads != "output" or constant > 0))
