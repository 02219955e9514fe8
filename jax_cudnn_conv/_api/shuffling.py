"""A convolution and then depth-to-space, as one transposed convolution that writes the large rows.

Features are ordered as the offsets within a block and then the channels. So the last spatial axis
needs only a reshape, and `rows` holds the factors of the others, with a 1 for it.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import jax.numpy as jnp
from jax import Array, lax

from .._model.geometry import ZEROS, Axis, Geometry, Shape
from .._model.problem import Problem
from .applied import Applied
from .call import Layout, Layouts

_FOLDED_FACTOR = 2  # Engines for larger strides are few and slow.


def shuffled_shape(shape: Shape, layout: Layout, factors: Shape) -> Shape:
    batch, *spatial, features = layout.sizes(shape)
    large = (n * factor for n, factor in zip(spatial, factors))
    return layout.shape((batch, *large, features // prod(factors)))


def shuffled(y: Array, layout: Layout, factors: Shape) -> Array:
    """Axis by axis, since an Explicit mesh takes only simple reshapes."""
    y = layout.enter(y, 1)
    for axis, factor in enumerate(factors, 1):
        if factor > 1:
            split = y.reshape(*y.shape[:-1], factor, y.shape[-1] // factor)
            y = lax.collapse(jnp.moveaxis(split, -2, axis + 1), axis, axis + 2)
    return layout.leave(y, 1)


def unshuffled(y: Array, layout: Layout, factors: Shape) -> Array:
    y = layout.enter(y, 1)
    for axis, factor in reversed(list(enumerate(factors, 1))):
        if factor > 1:
            before, size, after = y.shape[:axis], y.shape[axis], y.shape[axis + 1 :]
            split = y.reshape(*before, size // factor, factor, *after)
            y = lax.collapse(jnp.moveaxis(split, axis + 1, -2), -2)
    return layout.leave(y, 1)


def can_fold(problem: Problem, steps: Sequence[Applied], rows: Shape) -> bool:
    """Only an add's operand may differ between rows: no other's gradient is a plain sum."""
    g = problem.geometry
    return (
        max(rows, default=1) == _FOLDED_FACTOR
        and problem.op == "fprop"
        and jnp.issubdtype(problem.dtype, jnp.floating)
        and not (problem.lax_reason or problem.options.engines or g.empty)
        and g.groups == 1
        and all(axis.stride == axis.dilation == 1 for axis in g.axes)
        and all(s.operand is None or s.operand.size == 1 or s.kind == "add" for s in steps)
    )


def folded(
    problem: Problem, layouts: Layouts, x: Array, w: Array, steps: Sequence[Applied], rows: Shape
) -> tuple[Problem, Layouts, Array, Array, list[Applied]]:
    """Its result is the problem's, shuffled by `rows`."""
    g, (data, weights, result) = problem.geometry, layouts
    axes = []
    for axis, a, factor in zip(data.order[1:-1], g.axes, rows):
        if a.mode != ZEROS:
            widths = [(a.pad_low, a.pad_high) if i == axis else (0, 0) for i in range(x.ndim)]
            x, a = jnp.pad(x, widths, a.mode), a._replace(pad_low=0)
        pad_low = factor * (a.window - 1 - a.pad_low)
        axes.append(Axis(factor * a.y, x.shape[axis], factor * a.window, factor, 1, pad_low))
    channels = g.features // prod(rows)
    transposed = Geometry(g.batch, channels, g.channels, tuple(axes), shuffles=True)

    # The window is shuffled as an image is, with the layer's channels for its batch.
    window = Layout((g.rank, *range(g.rank), g.rank + 1))
    w = shuffled(lax.rev(weights.enter(w, 1), range(g.rank)), window, rows)
    layouts = (data, Layout(tuple(range(w.ndim)), regrouped=True), result)
    after = [_by_row(step, result, problem.result_shape[1:], rows) for step in steps]
    return problem.but(op="dgrad", geometry=transposed), layouts, x, w, after


def _by_row(step: Applied, layout: Layout, sizes: Shape, rows: Shape) -> Applied:
    if step.operand is None or step.operand.size == 1:
        return step
    batch, *spatial, _ = layout.sizes(step.operand.shape)
    spread = layout.shape((batch, *sizes[1:-2], spatial[-1], sizes[-1]))
    return replace(step, operand=shuffled(jnp.broadcast_to(step.operand, spread), layout, rows))
