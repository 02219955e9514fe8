"""A convolution whose windows tile the input is a matrix product of its patches.

The product goes to cuDNN as a 1x1 convolution, which keeps the epilogue fused.
"""

from ..._model.problem import Problem
from ..route import route
from .blocking import blocked
from .restatement import Restatement

_WIDE = 16


def patches_as_rows(problem: Problem) -> Restatement | None:
    g = problem.geometry
    tiles = all(a.stride == a.window and a.dilation == 1 and a.pad_low == 0 for a in g.axes)
    if route(problem).stencil or g.groups > 1 or g.taps == 1 or not tiles:
        return None
    blocks = [axis.window for axis in g.axes]
    if g.channels >= _WIDE and max(blocks) <= 8:
        # Gathering whole patches is a pass over x, whereas a patch's rows are contiguous already.
        if g.axes[-1].x % blocks[-1] or blocks[-1] == 1:
            return None
        # cuDNN 9.29 has no fast dgrad on an A100 for what that leaves: a stride on rows alone.
        if problem.op == "dgrad" and g.rank > 1 and not problem.architecture.tma_and_wgmma:
            return None
        blocks[:-1] = [1] * (g.rank - 1)
    return blocked(g, blocks)
