"""The activations that can be fused. Each row has a functor in cuda/steps/activations.cuh."""

from collections.abc import Callable
from math import pi, sqrt
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

_GELU_LINEAR = 2 * sqrt(2 / pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


class Activation(NamedTuple):
    function: Callable[[Array], Array]
    # (dy, saved) -> dz, where `saved` is the output unless `saves_preactivation`.
    gradient: Callable[[Array, Array], Array]
    saves_preactivation: bool = False


def _silu_gradient(dy: Array, z: Array) -> Array:
    s = jax.nn.sigmoid(z)
    return dy * (s + z * (s * (1 - s)))


def _gelu_gradient(dy: Array, z: Array) -> Array:
    s = jax.nn.sigmoid(z * (_GELU_LINEAR + _GELU_CUBIC * z * z))
    return dy * (s + z * (s * (1 - s)) * (_GELU_LINEAR + 3 * _GELU_CUBIC * z * z))


ACTIVATIONS = {
    "identity": Activation(jax.nn.identity, lambda dy, _: dy),
    "sigmoid": Activation(jax.nn.sigmoid, lambda dy, y: dy * (y * (1 - y))),
    "relu": Activation(jax.nn.relu, lambda dy, y: jnp.where(y > 0, dy, 0)),
    "tanh": Activation(jax.nn.tanh, lambda dy, y: dy * ((1 - y) * (1 + y))),
    "silu": Activation(jax.nn.silu, _silu_gradient, saves_preactivation=True),
    "gelu": Activation(jax.nn.gelu, _gelu_gradient, saves_preactivation=True),
}


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which sums and activations of this one are computed."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32 if narrow else dtype)


def widen(array: Array) -> Array:
    return array.astype(sum_dtype(array.dtype))
