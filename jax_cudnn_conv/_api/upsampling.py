"""Nearest upsampling and then a convolution, as one transposed convolution of the small input.

Taps that meet the same pixel are added up: doubling and then 3x3 takes 4/9 of the products.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from .._model.dtypes import widen
from .._model.geometry import ZEROS, Axis, Geometry, Shape, ceil_div
from .call import Layout, Layouts


def can_fold(axes: Sequence[Axis], factors: Shape) -> bool:
    return all(
        a.stride == a.dilation == 1 and _small_mode(a, factor) for a, factor in zip(axes, factors)
    )


def _small_mode(axis: Axis, factor: int) -> str | None:
    """The padding of the small input that repeats to this one. A reflection leaves out one
    position, so beyond the last pixel's repeats it is out of step with them."""
    if axis.mode != "reflect" or factor == 1:
        return axis.mode
    return "edge" if max(axis.pad_low, axis.pad_high) < factor else None


def upsampled_shape(shape: Shape, layout: Layout, factors: Shape) -> Shape:
    return layout.shape(tuple(n * f for n, f in zip(layout.sizes(shape), (1, *factors, 1))))


def repeated(x: Array, layout: Layout, factors: Shape) -> Array:
    for axis, factor in zip(layout.order[1:-1], factors):
        x = jnp.repeat(x, factor, axis) if factor > 1 else x
    return x


def folded(
    g: Geometry, layouts: Layouts, x: Array, w: Array, factors: Shape
) -> tuple[Geometry, Layouts, Array, Array]:
    """From the convolution of the large input to a dgrad. Its weights stay wide, and so does their
    gradient, of which that of `w` is a sum."""
    data, weights, result = layouts
    w = widen(w)
    for axis, factor in zip(weights.order, factors):
        shifted = []
        for shift in range(factor):
            config = [
                (shift, factor - 1 - shift, 0) if i == axis else (0, 0, 0) for i in range(w.ndim)
            ]
            shifted.append(lax.pad(w, jnp.zeros((), w.dtype), config))
        w = sum(shifted[1:], shifted[0])
    axes = []
    for axis, a, factor in zip(data.order[1:-1], g.axes, factors):
        low = 0
        if a.mode != ZEROS:
            low, high = (ceil_div(amount, factor) for amount in (a.pad_low, a.pad_high))
            widths = [(low, high) if i == axis else (0, 0) for i in range(x.ndim)]
            x = jnp.pad(x, widths, str(_small_mode(a, factor)))
        pad_low = a.window - 1 - a.pad_low + low * factor
        axes.append(Axis(a.y, x.shape[axis], a.window + factor - 1, factor, 1, pad_low))
    transposed = Geometry(g.batch, g.features, g.channels, tuple(axes), g.groups)
    return transposed, (data, replace(weights, flipped=True, regrouped=True), result), x, w
