"""Pooling whose backward pass is one loop over dx. For maxima it reads a byte for each window.

lax's own finds the maxima again, writes four indices for each, zeroes dx and scatters into it. For
sums it runs the whole window over dy with zeros inserted.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain, product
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

    def counts(self, shape: Shape) -> Shape:
        return tuple((n + sum(pads) - size) // by + 1 for n, size, by, pads in zip(shape, *self))

    def taps(self) -> Iterator[tuple[Shape, Shape]]:
        """In order, as how many strides each is from its window's own cell, and where in a cell."""
        along = [
            [divmod(tap - low, stride) for tap in range(size)]
            for size, stride, (low, _) in zip(*self)
        ]
        for tap in product(*along):
            shift, within = zip(*tap)
            yield shift, within


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def max_pool(windows: Windows, x: Array) -> Array:
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, *windows)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_choices(windows: Windows, x: Array) -> tuple[Array, Array]:
    """The maxima, and which tap gave each: the first of equal ones, as in lax."""
    counts, taps = windows.counts(x.shape), []
    # Taps that shared a slice of x would make XLA write it out.
    for shift, within in windows.taps():
        starts = (np.multiply(shift, windows.strides) + within).tolist()
        moved = _shifted(x, starts, np.multiply(counts, windows.strides).tolist(), -np.inf)
        taps.append(lax.slice(moved, (0,) * x.ndim, moved.shape, windows.strides))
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


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_pool(windows: Windows, x: Array) -> Array:
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, *windows)


@sum_pool.defjvp
def _sum_pool_jvp(windows: Windows, primals: Any, tangents: Any) -> tuple[Array, Array]:
    dot = jax.checkpoint(partial(_chosen, windows, None), prevent_cse=False)(*tangents)
    return sum_pool(windows, *primals), dot


def _chosen(windows: Windows, choices: Array | None, values: Array) -> Array:
    """For each window, the value at the tap that it has chosen, or else the sum of all."""
    cells, counts = _in_cells(windows, widen(values)), windows.counts(values.shape)
    inside = tuple(range(1, cells.ndim, 2))
    # For each shift, which tap lies at each place in a cell.
    numbers: dict[Shape, np.ndarray] = defaultdict(lambda: np.full(windows.strides, -1, np.int8))
    for number, (shift, within) in enumerate(windows.taps()):
        numbers[shift][within] = number
    terms = []
    for shift, own in numbers.items():
        taps = np.expand_dims(own, tuple(i - 1 for i in inside))
        chosen: Any = taps >= 0
        if choices is not None:
            moved = _shifted(choices, tuple(-n for n in shift), cells.shape[::2], 0)
            chosen = jnp.expand_dims(moved, inside) == taps
        terms.append(_shifted(jnp.where(chosen, cells, 0).sum(inside), shift, counts, 0))
    return sum(terms[1:], terms[0]).astype(values.dtype)


def _in_cells(windows: Windows, x: Array) -> Array:
    """Cuts each axis in two, so that no slice is strided: the transpose of one that is would test
    every position. On several devices only pooled values then cross to a neighbour."""
    counts = [ceil_div(n, stride) for n, stride in zip(x.shape, windows.strides)]
    padded = _shifted(x, (0,) * x.ndim, np.multiply(counts, windows.strides).tolist(), 0)
    return padded.reshape(list(chain(*zip(counts, windows.strides))))


def _shifted(x: Array, starts: Shape, shape: Shape, fill: float) -> Array:
    """An array of this shape whose first element is x[starts]."""
    config = [(-at, n + at - size, 0) for at, n, size in zip(starts, shape, x.shape)]
    return lax.pad(x, np.array(fill, x.dtype), config) if np.any(config) else x
