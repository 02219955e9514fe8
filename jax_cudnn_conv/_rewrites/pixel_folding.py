"""Narrow layers leave most of a tensor-core tile empty. Folding pixels into channels fills it."""

from .._kernel_rules import suits_kernels
from .._problem import Problem
from .blocking import blocked
from .restatement import Restatement

_FULL_WIDTH = 64
_MAX_FOLD = 16


def fold_pixels(problem: Problem) -> Restatement | None:
    g = problem.geometry
    last = g.axes[-1]
    if suits_kernels(problem) or not problem.tensor_cores or g.groups > 1 or last.dilation > 1:
        return None
    vector = 16 // problem.dtype.itemsize
    fold = 1
    while fold < _MAX_FOLD and 4 * fold <= last.y:
        channels, features = g.channels * fold * last.stride, g.features * fold
        unaligned_thin = any(n < 32 and n % vector for n in (channels, features))
        narrow = max(channels, features) * problem.dtype.itemsize < 2 * _FULL_WIDTH
        if not (narrow or unaligned_thin):
            break
        fold *= 2
    if fold == 1:
        return None
    # A width that the fold does not divide costs a copy, as padding the channels would.
    copies = last.x % (fold * last.stride) or last.y % fold
    aligned = g.channels % vector == 0 and g.features % vector == 0
    if copies and aligned and min(g.channels, g.features) > 16:
        return None
    return blocked(g, [1] * (g.rank - 1) + [fold * last.stride], fold)
