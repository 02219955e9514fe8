"""Max pooling whose backward pass is one loop over dx, from a byte for each window.

lax's own finds the maxima again, writes four indices for each, zeroes dx and scatters into it.
"""

from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._model.dtypes import widen
from .._model.geometry import Shape, ceil_div


class Windows(NamedTuple):
    """With an entry for each axis of the data, as `lax.reduce_window` takes them."""

    sizes: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def max_pool(windows: Windows, x: Array) -> Array:
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, *windows)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_choices(windows: Windows, x: Array) -> tuple[Array, Array]:
    """The maxima, and which tap gave each: the first of equal ones, as in lax."""
    config = [(low, high, 0) for low, high in windows.padding]
    padded = lax.pad(x, np.array(-np.inf, x.dtype), config)
    taps = []
    for tap in product(*map(range, windows.sizes)):
        ends = [n - size + 1 + t for n, size, t in zip(padded.shape, windows.sizes, tap)]
        taps.append(lax.slice(padded, tap, ends, windows.strides))
    best, choices = taps[0], jnp.zeros_like(taps[0], jnp.int8)
    for number, values in enumerate(taps[1:], 1):
        stays = best >= values
        best, choices = jnp.where(stays, best, values), jnp.where(stays, choices, np.int8(number))
    # Otherwise XLA may keep x, and choose during the backward pass.
    return lax.optimization_barrier((reduce(lax.max, taps), choices))


@max_pool.defjvp
def _max_pool_jvp(windows: Windows, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (y, _), (dot, _) = _with_choices_jvp(windows, primals, tangents)
    return y, dot


@_with_choices.defjvp
def _with_choices_jvp(windows: Windows, primals: Any, tangents: Any) -> Any:
    y, choices = _with_choices(windows, *primals)
    # The masks are as large as x, so they are made again rather than kept.
    dot = jax.checkpoint(partial(_chosen, windows), prevent_cse=False)(choices, *tangents)
    return (y, choices), (dot, np.zeros(choices.shape, jax.dtypes.float0))


def _chosen(windows: Windows, choices: Array, values: Array) -> Array:
    """Each axis is cut into cells of one stride, so that no slice is strided: the transpose of one
    that is would test every position."""
    spans = [ceil_div(size, stride) for size, stride in zip(windows.sizes, windows.strides)]
    cells = [count + span - 1 for count, span in zip(choices.shape, spans)]
    config = [
        (low, count * stride - n - low, 0)
        for (low, _), count, stride, n in zip(windows.padding, cells, windows.strides, values.shape)
    ]
    padded = lax.pad(values, np.zeros((), values.dtype), config)
    split = widen(padded).reshape([n for pair in zip(cells, windows.strides) for n in pair])
    inside = tuple(range(1, split.ndim, 2))
    numbers = np.full(np.multiply(spans, windows.strides), -1, np.int8)
    numbers[tuple(map(slice, windows.sizes))] = np.arange(prod(windows.sizes)).reshape(
        windows.sizes
    )
    numbers = numbers.reshape([n for pair in zip(spans, windows.strides) for n in pair])
    terms = []
    for shift in product(*map(range, spans)):
        own = numbers[_cells(shift, [1] * len(shift))]
        piece = split[_cells(shift, choices.shape)]
        terms.append(jnp.where(jnp.expand_dims(choices, inside) == own, piece, 0).sum(inside))
    return sum(terms[1:], terms[0]).astype(values.dtype)


def _cells(starts: Any, counts: Any) -> tuple[slice, ...]:
    return tuple(s for at, n in zip(starts, counts) for s in (slice(at, at + n), slice(None)))
