"""Bias and activation in plain JAX, for where no kernel applies them."""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from .._model.activations import ACTIVATIONS, widen
from .._model.problem import Problem


def per_channel(vector: Array, like: Array | ShapeDtypeStruct) -> Array:
    """Lines (copies, channels) up with an x or a y."""
    return jnp.expand_dims(vector, range(1, like.ndim - 1))


def apply_epilogue(problem: Problem, linear: Array, bias: Array | None) -> list[Array]:
    """The results of `problem`, from those of its bare convolution."""
    z = widen(linear)
    if bias is not None:
        z = z + per_channel(widen(bias), z)
    results = [ACTIVATIONS[problem.activation].function(z)]
    if problem.keep_preactivation:
        results.append(z)
    return [result.astype(problem.dtype) for result in results]


def convolve_nothing(problem: Problem, bias: Array | None) -> list[Array]:
    """The results of a problem in which some size is zero."""
    zeros = jnp.zeros(problem.geometry.shape(problem.result), problem.dtype)
    return apply_epilogue(problem, zeros, bias)


def activation_backward(
    dy: Array, saved: Array | None = None, *, activation: str, sums: bool
) -> list[Array]:
    """dz unless the activation is the identity, then the bias gradient if `sums`."""
    dz = widen(dy)
    results = []
    if saved is not None:
        dz = ACTIVATIONS[activation].gradient(dz, widen(saved))
        results.append(dz)
    if sums:
        results.append(dz.sum(range(1, dz.ndim - 1), dtype=dz.dtype))
    return [result.astype(dy.dtype) for result in results]
