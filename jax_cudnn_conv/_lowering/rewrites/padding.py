"""Brings padding within what the engines take."""

import jax.numpy as jnp
from jax import Array

from ..._model.geometry import ZEROS, Axis, ceil_div
from ..._model.problem import Problem
from ..fusing import writes_wide_result
from ..route import route
from .restatement import Restatement, pad_axes


def write_out_borders(problem: Problem, first: int = 0) -> Restatement | None:
    """Copies x into the padding that is made of it, on the spatial axes from `first` on."""
    g = problem.geometry
    if not g.pads_with_x:
        return None
    widths = {
        i: (axis.pad_low, max(axis.pad_high, 0))
        for i, axis in enumerate(g.axes)
        if i >= first and axis.mode != ZEROS
    }

    def pad(x: Array) -> Array:
        for i, pair in widths.items():
            x = jnp.pad(x, [pair if a == 2 + i else (0, 0) for a in range(x.ndim)], g.axes[i].mode)
        return x

    axes = list(g.zero_padded().axes)
    for i, pair in widths.items():
        axes[i] = axes[i]._replace(x=axes[i].x + sum(pair), pad_low=0)
    return Restatement(g.but(axes=tuple(axes)), x=pad, x_bias=None)


def crop(problem: Problem) -> Restatement | None:
    """Turns negative padding into a slice of x."""
    g = problem.geometry
    if all(axis.pad_low >= 0 and axis.pad_high >= 0 for axis in g.axes):
        return None
    amounts, axes = [], []
    for axis in g.axes:
        low = min(max(-axis.pad_low, 0), axis.x)
        high = min(max(-axis.pad_high, 0), axis.x - low)
        amounts.append((-low, -high))
        axes.append(axis._replace(x=axis.x - low - high, pad_low=axis.pad_low + low))
    return Restatement(g.but(axes=tuple(axes)), x=lambda x: pad_axes(x, 2, amounts), x_bias=None)


def drop_dead_taps(problem: Problem) -> Restatement | None:
    """Drops the outer taps of a dilated window that meet only padding, however far they reach."""
    g = problem.geometry
    amounts, axes = [], []
    for axis in g.axes:
        first, end = _live_taps(axis) if axis.dilation > 1 else (0, axis.window)
        amounts.append((-first, end - axis.window))
        axes.append(
            axis._replace(
                window=end - first,
                pad_low=axis.pad_low - first * axis.dilation,
                dilation=axis.dilation if end - first > 1 else 1,
            )
        )
    if tuple(axes) == g.axes:
        return None
    return Restatement(g.but(axes=tuple(axes)), w=lambda w: pad_axes(w, 1, amounts))


def _live_taps(axis: Axis) -> tuple[int, int]:
    first = ceil_div(axis.pad_low - (axis.y - 1) * axis.stride, axis.dilation)
    first = min(max(first, 0), axis.window)
    end = (axis.x - 1 + axis.pad_low) // axis.dilation + 1
    return first, min(max(end, first), axis.window)


def pad_explicitly(problem: Problem) -> Restatement | None:
    """Copies x into the padding that cuDNN has no good engine for."""
    if route(problem).stencil:
        return None
    g = problem.geometry
    # Only the tensor-core engines take uneven padding.
    widened = problem.wide and not writes_wide_result(problem)
    on_tensor_cores = problem.tensor_cores and (
        not widened or "float32" in problem.architecture.tensor_cores
    )
    takes_uneven = on_tensor_cores and not (g.depthwise and g.groups > 1)
    return write_out_padding(problem, keep_even=not takes_uneven)


def write_out_padding(problem: Problem, *, keep_even: bool = False) -> Restatement | None:
    """Leaves less padding than the window's reach, and the same on both sides if `keep_even`."""
    g = problem.geometry
    amounts, axes = [], []
    for axis in g.axes:
        low, high = (min(pad, axis.reach - 1) for pad in (axis.pad_low, axis.pad_high))
        if keep_even:
            low = high = min(low, high)
        amounts.append((axis.pad_low - low, axis.pad_high - high))
        axes.append(axis._replace(x=axis.x + sum(amounts[-1]), pad_low=low))
    if tuple(axes) == g.axes:
        return None
    return Restatement(g.but(axes=tuple(axes)), x=lambda x: pad_axes(x, 2, amounts))
