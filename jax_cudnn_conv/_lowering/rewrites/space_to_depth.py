"""Trades strides for channels. For dgrad and transposed convolutions this is depth-to-space."""

from math import prod

from ..._model.geometry import ceil_div
from ..._model.problem import Problem
from ..fusing import writes_rows
from ..route import route
from .blocking import blocked
from .pixel_folding import MAX_STRIDE
from .restatement import Restatement

_THIN = 16
_TILE_BYTES = 128
_MAX_FEATURES = 256


def unshuffle(problem: Problem) -> Restatement | None:
    """cuDNN is faster on the layer that was written, so only our kernels write the large rows."""
    g = problem.geometry
    if not g.shuffles or writes_rows(problem):
        return None
    return blocked(g.but(shuffles=False), [axis.stride for axis in g.axes])


def space_to_depth(problem: Problem) -> Restatement | None:
    g = problem.geometry
    if route(problem).stencil or not problem.tensor_cores or g.groups > 1:
        return None
    # A window shorter than its stride would make most of the new weights zeros.
    blocks = [a.stride if a.dilation == 1 and a.window >= a.stride else 1 for a in g.axes]
    if g.channels >= _THIN and max(blocks) <= MAX_STRIDE:
        # With enough channels already, only the free reshape of the last axis pays.
        last = g.axes[-1]
        if problem.op != "dgrad" or last.x % last.stride or g.rank > 1:
            return None
    if max(blocks) == 1:
        return None
    if max(blocks[:-1], default=1) > 1 and blocks[-1] > 1:
        return _as_whole_tiles(problem, blocks)
    return blocked(g, blocks)


def _as_whole_tiles(problem: Problem, blocks: list[int]) -> Restatement:
    """Gathering rows copies x, so the same copy folds pixels and pads the channels."""
    g = problem.geometry
    channels, tile = prod(blocks) * g.channels, _TILE_BYTES // problem.dtype.itemsize
    unfolded = blocked(g, blocks, repacked_to=ceil_div(channels, problem.vector) * problem.vector)
    if route(problem.but(geometry=unfolded.geometry)).hopper:
        return unfolded
    fold = 1
    while (
        problem.large
        and 2 * fold * channels <= tile
        and 2 * fold * g.features <= _MAX_FEATURES
        and g.axes[-1].y % (2 * fold) == 0
    ):
        fold *= 2
    multiple = tile // 2 if fold * channels > tile // 4 else problem.vector
    padded = ceil_div(fold * channels, multiple) * multiple
    return blocked(g, [*blocks[:-1], fold * blocks[-1]], fold, repacked_to=padded)
