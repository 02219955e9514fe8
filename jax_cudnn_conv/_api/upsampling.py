"""Nearest upsampling and then a convolution, as one transposed convolution of the small input.

Taps that meet the same pixel are added up: doubling and then 3x3 takes 4/9 of the products.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from .._model.dtypes import widen
from .._model.geometry import Axis, Geometry, Shape
from .call import Layout

Layouts = tuple[Layout, Layout, Layout]


def can_fold(strides: Shape, dilation: Shape) -> bool:
    return set(strides) == set(dilation) == {1}


def upsampled_shape(shape: Shape, layout: Layout, factors: Shape) -> Shape:
    return layout.shape(tuple(n * f for n, f in zip(layout.sizes(shape), (1, *factors, 1))))


def repeated(x: Array, layout: Layout, factors: Shape) -> Array:
    for axis, factor in zip(layout.order[1:-1], factors):
        x = jnp.repeat(x, factor, axis) if factor > 1 else x
    return x


def folded(
    g: Geometry, layouts: Layouts, w: Array, factors: Shape
) -> tuple[Geometry, Layouts, Array]:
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
    axes = tuple(
        Axis(a.y, a.x // factor, a.window + factor - 1, factor, 1, a.window - 1 - a.pad_low)
        for a, factor in zip(g.axes, factors)
    )
    transposed = Geometry(g.batch, g.features, g.channels, axes, g.groups)
    return transposed, (data, replace(weights, flipped=True, regrouped=True), result), w
