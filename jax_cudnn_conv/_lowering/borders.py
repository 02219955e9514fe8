"""Reflect, circular and edge padding of a large x, which is never copied.

The layer runs with zero padding, and its borders are then put right in place. For each axis that
takes the same layer again, on the two ends of its operands with the middle left out.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._model.dtypes import widen
from .._model.geometry import ZEROS, Axis, Role, ceil_div
from .._model.problem import Problem
from .._model.steps import Step
from .lax_steps import Operands
from .rewrites import Convolve, Restatement, run_restated
from .rewrites.padding import write_out_borders
from .route import route

# For each axis. Copying less, there and back, takes no longer than the dozen launches that save it.
_MIN_BYTES = 32 * 2**20
_MIN_SHORTENING = 8


class Ends(NamedTuple):
    number: int  # Of the spatial axis.
    short: Axis
    x: tuple[int, int]  # How many positions at each end the padding is made of, or is seen with.
    y: tuple[int, int]  # How many meet the padding.

    @classmethod
    def of(cls, index: int, axis: Axis) -> "Ends":
        low = ceil_div(axis.pad_low, axis.stride)
        inside = (axis.x + axis.pad_low - axis.reach) // axis.stride + 1
        copied = max(axis.pad_low, axis.pad_high) + 1
        head = max(copied, (low - 1) * axis.stride - axis.pad_low + axis.reach)
        tail = max(copied, axis.x - inside * axis.stride + axis.pad_low)
        skipped = max(0, (axis.x - head - tail) // axis.stride)
        short = axis._replace(x=axis.x - skipped * axis.stride, y=axis.y - skipped)
        return cls(index, short, (head, tail), (low, max(0, axis.y - inside)))

    def shortened(self, problem: Problem) -> Problem:
        axes = list(problem.geometry.axes)
        axes[self.number] = self.short
        return problem.but(geometry=problem.geometry.but(axes=tuple(axes)))

    def cut(self, role: Role, array: Array) -> Array:
        if role == "w":
            return array
        head, axis = getattr(self, role)[0], 2 + self.number
        tail = array.shape[axis] - (getattr(self.short, role) - head)
        parts = [lax.slice_in_dim(array, a, b, axis=axis) for a, b in ((0, head), (tail, None))]
        return jnp.concatenate(parts, axis)

    def put(self, role: Role, array: Array, short: Array) -> Array:
        (head, tail), axis = getattr(self, role), 2 + self.number
        # XLA would copy all of the array if the kernel that updates it also read it.
        short = lax.optimization_barrier(short.astype(array.dtype))
        for count, start in ((head, 0), (tail, array.shape[axis] - tail)):
            at = start and short.shape[axis] - tail
            part = lax.slice_in_dim(short, at, at + count, axis=axis)
            array = lax.dynamic_update_slice_in_dim(array, part, start, axis)
        return array


# The operands of the problem's short form: the two of the product, and those of the steps.
Shorten = Callable[[Ends], tuple[Array, Array, Operands]]


def _all_ends(problem: Problem) -> list[Ends]:
    return [Ends.of(i, axis) for i, axis in enumerate(problem.geometry.axes) if axis.mode != ZEROS]


def corrects_borders(problem: Problem) -> bool:
    g, all_ends = problem.geometry, _all_ends(problem)
    if not all_ends:
        return False
    long = all(_MIN_SHORTENING * ends.short.x <= g.axes[ends.number].x for ends in all_ends)
    large = g.size("x") * problem.dtype.itemsize >= _MIN_BYTES * len(all_ends)
    # The parts of dw are added in float32, which cuDNN is slower to give from 16 bits.
    wide = problem.op != "wgrad" or problem.dtype.itemsize > 2 or route(problem).ours
    return long and large and wide and not problem.options.engines


def zero_padded(problem: Problem) -> Problem:
    """With a dw that is not yet rounded."""
    return problem.with_wide_dw().but(geometry=problem.geometry.zero_padded())


def shortened_operands(ends: Ends, problem: Problem, operands: Operands) -> Operands:
    """A gradient's borders are added to it, so what its steps add must not come again."""

    def shortened(step: Step, operand: Array | None) -> Array | None:
        if operand is None or step.extent != "full":
            return operand
        short = ends.cut(problem.result, operand)
        return jnp.zeros_like(short) if step.adds and problem.op != "fprop" else short

    return list(map(shortened, problem.epilogue, operands))


def convolve_bordered(
    problem: Problem, a: Array, b: Array, operands: Operands, convolve: Convolve
) -> list[Array]:
    def shorten(ends: Ends) -> tuple[Array, Array, Operands]:
        own = shortened_operands(ends, problem, operands)
        return ends.cut(problem.operands[0], a), ends.cut(problem.operands[1], b), own

    results: Sequence[Array] = convolve(zero_padded(problem), a, b, operands)
    if problem.op != "fprop":
        return [with_borders(problem, results[0], shorten, convolve).astype(problem.result_dtype)]
    # The epilogue is not linear, so the borders are computed whole.
    for ends in _all_ends(problem):
        borders = convolve(ends.shortened(problem), *shorten(ends))
        results = [ends.put("y", result, border) for result, border in zip(results, borders)]
    # Or XLA would put the last border in again for each reader, and copy the array for that.
    return lax.optimization_barrier(list(results))


def with_borders(problem: Problem, gradient: Array, shorten: Shorten, convolve: Convolve) -> Array:
    """Adds what the padding gives to a dx or dw of zero padding."""
    for ends in _all_ends(problem):
        short = ends.shortened(problem.with_wide_dw())
        (part,) = run_restated(short, _padding_alone(short, ends.number), *shorten(ends), convolve)
        if problem.op == "wgrad":
            gradient = gradient + part
        else:
            gradient = ends.put("x", gradient, widen(ends.cut("x", gradient)) + widen(part))
    return gradient


def _padding_alone(problem: Problem, index: int) -> Restatement:
    """That of one axis, with the corners that it shares with the later ones."""
    written, axis = write_out_borders(problem, index), problem.geometry.axes[index]
    assert written
    at = np.arange(written.geometry.axes[index].x) - axis.pad_low
    outside = ((at < 0) | (at >= axis.x)).reshape(-1, *[1] * (problem.geometry.rank - index))
    return replace(written, x=lambda x: jnp.where(outside, written.x(x), 0))
