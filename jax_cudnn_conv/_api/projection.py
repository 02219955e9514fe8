"""A 1x1 convolution's moments, and a scale and a shift of its result, from its input alone.

With y = x w, the sums of y and y * y follow from those of x and its Gram matrix, and a scale joins
w. So y is never written, and the backward pass reads neither it nor a gradient of it.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._model.dtypes import widen
from .._model.geometry import Axis, Geometry
from .._model.kinds import AFFINE
from .._model.options import current_options
from .._model.problem import Problem
from .._primitives.convolution import convolve
from .applied import Applied

# The statistics' share of dx is below one rounding of the convolution's share, which is rounded
# already. Their sum would round back to that share, unless it is scaled off the grid first.
_OFF_THE_GRID = (5**0.5 - 1) / 2

_times = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Projection(NamedTuple):
    """y = x w + offset, where x is centred so that no mean cancels in a sum of its products."""

    x: Array  # (batch, *spatial, channels)
    w: Array  # (channels, features)
    offset: Array
    total: Array  # Of x w, which is nearly zero but has a derivative.
    squares: Array

    def sums(self, adds: Sequence[Applied]) -> list[Array]:
        """Of y after these steps, and of its square. Each is (1, features)."""
        count, offset = prod(self.x.shape[:-1]), self.with_steps(adds)[1][None]
        total = self.total + count * offset
        return [total, self.squares + offset * (self.total + total)]

    def with_steps(self, steps: Sequence[Applied]) -> tuple[Array, Array]:
        """The weights and the bias after adds and scales with an operand for each feature."""
        w, offset = self.w, self.offset
        for step in steps:
            assert step.kind in AFFINE and step.operand is not None
            flat = Applied(step.kind, operand=step.operand.ravel())
            w, offset = flat(w) if step.kind == "scale" else w, flat(offset)
        return w, offset


@jax.jit
def project(x: Array, w: Array) -> Projection:
    wide, w = widen(x), widen(w)
    total, count = wide.sum(range(x.ndim - 1)), prod(x.shape[:-1])
    mean = lax.stop_gradient(total / count)
    centred, shrunk = (wide - mean) * _OFF_THE_GRID, w / _OFF_THE_GRID
    # With a cast each, the two gradients are added in float32.
    gram = _gram(_gram_problem(x), centred.astype(x.dtype))
    squares = (shrunk * _times(gram, shrunk)).sum(0)
    total = _times(total - lax.stop_gradient(total), w)
    return Projection(centred.astype(x.dtype), shrunk, _times(mean, w), total, squares)


def _gram_problem(x: Array) -> Problem:
    """It holds the options, since their block may have ended before a derivative is taken."""
    batch, *sizes, channels = x.shape
    geometry = Geometry(batch, channels, channels, tuple(Axis(n, n, 1) for n in sizes))
    problem = Problem("wgrad", geometry, x.dtype, lax.Precision.DEFAULT, None, current_options())
    return problem.with_wide_dw()


def _products(problem: Problem, a: Array, b: Array) -> Array:
    channels = a.shape[-1]
    return convolve(problem, {"a": a[None], "w": b[None]})[0].reshape(channels, channels)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gram(problem: Problem, x: Array) -> Array:
    return _products(problem, x, x)


@_gram.defjvp
def _gram_jvp(problem: Problem, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """One product, where JAX's rule would have two."""
    half = _products(problem, *primals, *tangents)
    return _gram(problem, *primals), half + half.T
