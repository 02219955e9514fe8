"""Trades strides for channels. For dgrad and transposed convolutions this is depth-to-space."""

from .._kernel_rules import suits_kernels
from .._problem import Problem
from .blocking import blocked
from .restatement import Restatement

_THIN = 16
# The largest stride that Hopper's tensor copies take.
_MAX_STRIDE = 8


def space_to_depth(problem: Problem) -> Restatement | None:
    g = problem.geometry
    if suits_kernels(problem) or not problem.tensor_cores or g.groups > 1:
        return None
    # A window shorter than its stride would make most of the new weights zeros.
    blocks = [a.stride if a.dilation == 1 and a.window >= a.stride else 1 for a in g.axes]
    if g.channels >= _THIN and max(blocks) <= _MAX_STRIDE:
        # With enough channels already, only the free reshape of the last axis pays.
        last = g.axes[-1]
        if problem.op != "dgrad" or last.x % last.stride or g.rank > 1:
            return None
    return blocked(g, blocks) if max(blocks) > 1 else None
