"""A dilated convolution is an undilated one over each residue of the position by the dilation."""

from math import prod

import jax.numpy as jnp
from jax import Array

from ..._model.geometry import Axis, Geometry, ceil_div
from ..._model.problem import Problem
from ..route import route
from .restatement import Restatement, pad_axes

# By rank, the reach up to which cuDNN's fast engines take a dilated window as it is.
_FAST_REACH = {1: 128, 2: 128, 3: 16}
_WIDE = 64
_MAX_GROWTH = 2  # Of y, by padding. Beyond it an fprop is faster in cuDNN's older engines.


def undilate(problem: Problem) -> Restatement | None:
    g = problem.geometry
    periods = [axis.dilation if axis.stride == 1 else 1 for axis in g.axes]
    if route(problem).stencil or max(periods) == 1:
        return None
    too_far = any(axis.reach > _FAST_REACH[g.rank] for axis in g.axes) or _lacks_engines(problem)
    if g.rank == 1:
        (axis,) = g.axes
        free = not any(size % axis.dilation for size in (axis.x, axis.y, axis.pad_low))
        slow = too_far or (problem.op == "wgrad" and not route(problem).hopper)
        return _residues_as_columns(g) if free or slow else None
    if not too_far:
        return None
    restatement = _residues_as_samples(g, periods)
    padded = restatement.geometry.size("y") > _MAX_GROWTH * g.size("y")
    return None if padded and problem.op == "fprop" and problem.tensor_cores else restatement


def _lacks_engines(problem: Problem) -> bool:
    """Without tensor cores, cuDNN 9.29 may have only its last resort for a dilated fprop. Beside
    this many products a copy costs little."""
    plain = problem.dtype == jnp.float32 and not problem.tensor_cores
    return plain and problem.op == "fprop" and problem.geometry.group_channels >= _WIDE


def _within_residue(axis: Axis, period: int) -> Axis:
    if period == 1:
        return axis
    x = ceil_div(axis.x + axis.pad_low % period, period)
    return Axis(x, ceil_div(axis.y, period), axis.window, pad_low=axis.pad_low // period)


def _split(array: Array, periods: list[int], leads: list[int]) -> Array:
    """Makes each spatial axis (quotient, residue), after `leads` zeros."""
    sizes = array.shape[2:-1]
    amounts = [(lead, -(size + lead) % n) for size, lead, n in zip(sizes, leads, periods)]
    padded = pad_axes(array, 2, amounts)
    pairs = (k for size, n in zip(padded.shape[2:-1], periods) for k in (size // n, n))
    return padded.reshape(*array.shape[:2], *pairs, -1)


def _residues_as_columns(g: Geometry) -> Restatement:
    """1D as 2D, which is a free reshape when the dilation divides the sizes and the padding."""
    (axis,) = g.axes
    period = axis.dilation
    return Restatement(
        g.but(axes=(_within_residue(axis, period), Axis(period, period, 1))),
        x=lambda x: _split(x, [period], [axis.pad_low % period]),
        w=lambda w: w[:, :, None],
        y=lambda y: _split(y, [period], [0]),
    )


def _residues_as_samples(g: Geometry, periods: list[int]) -> Restatement:
    def into_batch(array: Array, leads: list[int]) -> Array:
        residues = range(3, 2 + 2 * g.rank, 2)
        moved = jnp.moveaxis(_split(array, periods, leads), residues, range(2, 2 + g.rank))
        return moved.reshape(g.copies, -1, *moved.shape[2 + g.rank :])

    return Restatement(
        g.but(batch=g.batch * prod(periods), axes=tuple(map(_within_residue, g.axes, periods))),
        x=lambda x: into_batch(x, [a.pad_low % n for a, n in zip(g.axes, periods)]),
        y=lambda y: into_batch(y, [0] * g.rank),
    )
