"""Splits a problem that equal slices cannot bring within cuDNN's size limit. It costs copies."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array, lax

from .._model.geometry import Axis, Geometry, Role, ceil_div
from .._model.problem import Problem
from .lax_steps import Operands
from .rewrites import Convolve

Ranges = dict[Role, tuple[int, int]]  # What a part takes of each role, along the axis that was cut.
Part = tuple[Geometry, Ranges]


def convolve_halves(
    problem: Problem, a: Array, b: Array, operands: Operands, convolve: Convolve
) -> list[Array]:
    axis, parts = _halves(problem)
    summed = problem.result not in parts[0][1]
    of_half = problem.with_wide_dw() if summed else problem
    results = []
    for geometry, ranges in parts:

        def part(role: Role, array: Array, ranges: Ranges = ranges) -> Array:
            # A step's operand may lack the axis, and is then the same all along it.
            has_axis = role in ranges and axis < array.ndim - 1
            return lax.slice_in_dim(array, *ranges[role], axis=axis) if has_axis else array

        own_a, own_b = map(part, problem.operands, (a, b))
        own = [None if operand is None else part(problem.result, operand) for operand in operands]
        results.append(convolve(of_half.but(geometry=geometry), own_a, own_b, own))
    if summed:
        return [(results[0][0] + results[1][0]).astype(problem.result_dtype)]
    return [jnp.concatenate(pair, axis) for pair in zip(*results)]


def _halves(problem: Problem) -> tuple[int, list[Part]]:
    g = problem.geometry
    if g.copies > 1:
        return 0, [
            (g.but(copies=high - low), dict.fromkeys(("x", "w", "y"), (low, high)))
            for low, high in _ranges(g.copies)
        ]
    if g.batch > 1:
        return 1, [
            (g.but(batch=high - low), dict.fromkeys(("x", "y"), (low, high)))
            for low, high in _ranges(g.batch)
        ]
    # dgrad is cut by its result x, so that the halves need not be summed.
    sizes = [axis.x if problem.op == "dgrad" else axis.y for axis in g.axes]
    if max(sizes) < 2:
        raise ValueError(f"one position of {g} exceeds 2 GiB, which cannot be split further")
    index = sizes.index(max(sizes))
    parts: list[Part] = []
    for own in _ranges(sizes[index]):
        whole = g.axes[index]
        x, y = (
            (own, outputs_of(whole, *own))
            if problem.op == "dgrad"
            else (inputs_of(whole, *own), own)
        )
        part = whole._replace(
            x=x[1] - x[0], y=y[1] - y[0], pad_low=whole.pad_low + x[0] - y[0] * whole.stride
        )
        axes = (*g.axes[:index], part, *g.axes[index + 1 :])
        parts.append((g.but(axes=axes), {"x": x, "y": y}))
    return 2 + index, parts


def _ranges(size: int) -> Iterator[tuple[int, int]]:
    yield 0, size // 2
    yield size // 2, size


def _clipped(low: int, high: int, size: int) -> tuple[int, int]:
    low = min(max(low, 0), size)
    return low, min(max(high, low), size)


def inputs_of(axis: Axis, low: int, high: int) -> tuple[int, int]:
    last = (high - 1) * axis.stride - axis.pad_low
    return _clipped(low * axis.stride - axis.pad_low, last + axis.reach, axis.x)


def outputs_of(axis: Axis, low: int, high: int) -> tuple[int, int]:
    first = ceil_div(low + axis.pad_low - axis.reach + 1, axis.stride)
    return _clipped(first, (high - 1 + axis.pad_low) // axis.stride + 1, axis.y)
