"""One device's share of a split convolution: halos, a smaller convolution, and sums."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from jax import Array, lax

from ..._model.geometry import Axis, Geometry, Role, ceil_div
from ..._model.problem import Problem
from ..halving import inputs_of, outputs_of
from ..lax_steps import Operands, apply_prologue, finish_epilogue
from ..rewrites import Convolve
from .halos import Line, Range, with_halos
from .split import Split, factors_of, spatial_factor, summed_factors


class Share(NamedTuple):
    """Of a spatial axis. Each list has an entry for each device along it."""

    axis: Axis
    starts: Sequence[int]  # Of the first operand's rows that the device reads.
    needed: Sequence[Range]  # Those of them that its own rows depend on.
    skipped: Sequence[int]  # Rows that it computes before its own.


def _share_of_y(axis: Axis, devices: int) -> Share:
    rows = ceil_div(axis.y, devices)
    local = axis._replace(x=(rows - 1) * axis.stride + axis.reach, y=rows, pad_low=0)
    starts = [i * rows * axis.stride - axis.pad_low for i in range(devices)]
    return Share(local, starts, _needed(partial(inputs_of, axis), axis.y, devices), [0] * devices)


def _share_of_x(axis: Axis, devices: int) -> Share:
    """All devices run one program, so each starts at a multiple of the stride."""
    rows = ceil_div(axis.x, devices)
    strides, skipped = zip(*(divmod(i * rows, axis.stride) for i in range(devices)))
    x = rows + max(skipped)
    first = ceil_div(axis.pad_low - axis.reach + 1, axis.stride)
    last = (x - 1 + axis.pad_low) // axis.stride
    local = axis._replace(x=x, y=last - first + 1, pad_low=axis.pad_low - first * axis.stride)
    needed = _needed(partial(outputs_of, axis), axis.x, devices)
    return Share(local, [first + n for n in strides], needed, skipped)


def _needed(reached: Callable[[int, int], Range], size: int, devices: int) -> list[Range]:
    rows = ceil_div(size, devices)
    starts = range(0, rows * devices, rows)
    return [reached(i, min(i + rows, size)) if i < size else (0, 0) for i in starts]


def _shares(problem: Problem, split: Split) -> dict[int, tuple[Line, Share]]:
    """By the axis of x and y."""
    share = _share_of_x if problem.op == "dgrad" else _share_of_y
    return {
        2 + i: (Line(split.mesh, names), share(axis, split.count(names)))
        for i, axis in enumerate(problem.geometry.axes)
        if (names := split.of(spatial_factor(i)))
    }


def local_geometry(problem: Problem, split: Split) -> Geometry:
    g, shares = problem.geometry, _shares(problem, split)

    def part(size: int, *factors: str) -> int:
        return ceil_div(size, split.count(sum(map(split.of, factors), ())))

    return g.but(
        copies=part(g.copies, "copies"),
        batch=part(g.batch, "batch"),
        channels=part(g.channels, "channels", "groups"),
        features=part(g.features, "features", "groups"),
        groups=part(g.groups, "groups"),
        axes=tuple(shares[i][1].axis if i in shares else a for i, a in enumerate(g.axes, 2)),
    )


def convolve_share(
    convolve: Convolve, split: Split, problem: Problem, a: Array, b: Array, operands: Operands
) -> list[Array]:
    """The steps' operands are sharded as the result is."""
    g, shares = problem.geometry, _shares(problem, split)
    if not all(step.row.keeps_zero for step in problem.prologue):
        problem, a, b = apply_prologue(problem, a, b)
    a, b = map(partial(_cleared, split, g), problem.operands, (a, b))
    local, role = problem.but(geometry=local_geometry(problem, split)), problem.operands[0]
    for axis, (line, share) in shares.items():
        length = local.geometry.shape(role)[axis]
        a = with_halos(line, a, axis, share.starts, length, share.needed)

    summed = sum(map(split.of, summed_factors(problem)), ())
    if not summed and not any(any(share.skipped) for _, share in shares.values()):
        return convolve(local, a, b, operands)
    (z,) = convolve(local.until(0), a, b, ())
    for axis, (line, share) in shares.items():
        if any(share.skipped):
            z = line.slice(z, axis, share.skipped, z.shape[axis] - max(share.skipped))
    for axis, factor in enumerate(factors_of(g, problem.result)):
        if names := split.scattered.get(factor):
            z = lax.psum_scatter(z, names, scatter_dimension=axis, tiled=True)
            summed = tuple(name for name in summed if name not in names)
    return finish_epilogue(local, 0, [lax.psum(z, summed)], operands)


def _cleared(split: Split, g: Geometry, role: Role, shard: Array) -> Array:
    for axis, (factor, size) in enumerate(zip(factors_of(g, role), g.shape(role))):
        shard = Line(split.mesh, split.of(factor)).clear_padding(shard, axis, size)
    return shard
