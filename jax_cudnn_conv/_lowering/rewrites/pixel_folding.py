"""Narrow layers leave most of a tensor-core tile empty. Folding pixels into channels fills it.

x and y fold separately where they can. Folding y alone, as a longer window with a longer stride,
adds far fewer products than folding both.
"""

from ..._model.problem import Problem
from ..route import MAX_ORDINARY_TAPS, route
from .blocking import blocked, blocked_axis
from .restatement import Restatement

MAX_STRIDE = 8  # The largest that Hopper's tensor copies take.
_TILE = 64
_SLAB = 32
_MAX_FOLD = 16
_GROUP_WIDTH = 16
_MAX_BAND_BYTES = 2**24
# From this width, padding the channels costs less than the products that a fold adds.
_PADDED_FROM = 32


def fold_pixels(problem: Problem) -> Restatement | None:
    g = problem.geometry
    last = g.axes[-1]
    if route(problem).stencil or not problem.tensor_cores or g.groups > 1 or last.dilation > 1:
        return None
    if route(problem).copies_apart or _makes_good_groups(problem):
        return None
    if route(problem).hopper:
        return _fill_slab(problem)
    if shorter := _shorten_row(problem):
        return shorter
    fold = 1
    while fold < _MAX_FOLD and 4 * fold <= last.y and _wants_more(problem, fold):
        fold *= 2
    block = _x_block(problem, fold)
    if fold == block == 1:
        return None
    # A width that the fold does not divide costs a copy, as padding the channels would.
    copied = [g.channels] * (last.x % block > 0) + [g.features] * (last.y % fold > 0)
    if any(width > 16 and width % problem.vector == 0 for width in copied):
        return None
    return blocked(g, [1] * (g.rank - 1) + [block], fold)


def _shorten_row(problem: Problem) -> Restatement | None:
    """cuDNN's Hopper engines take no long rows, and beside one a band's zeros are few. A folded
    wgrad would need a float32 dw, for which the engines are slower."""
    g = problem.geometry
    last = g.axes[-1]
    long = last.window > MAX_ORDINARY_TAPS and last.stride == 1 and g.copies == 1
    wide = min(g.channels, g.features) >= _SLAB
    if not (long and wide and problem.architecture.tma_and_wgmma) or problem.op == "wgrad":
        return None
    for fold in (2, 4, 8, _MAX_FOLD):
        if g.size("w") * fold * problem.dtype.itemsize > _MAX_BAND_BYTES or 4 * fold > last.y:
            break
        if blocked_axis(last, fold, fold).window <= MAX_ORDINARY_TAPS:
            return blocked(g, [1] * (g.rank - 1) + [fold], fold)
    return None


def _makes_good_groups(problem: Problem) -> bool:
    """Copies that get here run as groups, and cuDNN has engines for narrow ones."""
    g = problem.geometry
    return g.copies > 1 and g.channels % _GROUP_WIDTH == g.features % _GROUP_WIDTH == 0


def _fill_slab(problem: Problem) -> Restatement | None:
    """hopper.cu takes channels 32 at a time, and a fold is free where it divides the width."""
    g = problem.geometry
    last, fold = g.axes[-1], 1
    while (
        2 * fold * max(last.stride * g.channels, g.features) <= _SLAB
        and last.x % (2 * fold * last.stride) == last.y % (2 * fold) == 0
    ):
        fold *= 2
    return blocked(g, [1] * (g.rank - 1) + [fold * last.stride], fold) if fold > 1 else None


def _folds_apart(problem: Problem) -> bool:
    """cuDNN's strided dgrad is slow, and so are its strided engines for long 3D windows."""
    g = problem.geometry
    return problem.op != "dgrad" and g.rank < 3 and g.axes[-1].window > 1


def _misaligned(problem: Problem, width: int) -> bool:
    return width < _PADDED_FROM and width % problem.vector > 0


def _too_few_channels(problem: Problem, channels: int) -> bool:
    # The fast wgrad engines need a whole tile of x's channels. fprop only sums over them.
    least = _TILE // 2 + 1 if problem.op == "wgrad" else 48 // problem.dtype.itemsize
    return problem.large and channels < least


def _x_block(problem: Problem, fold: int) -> int:
    g = problem.geometry
    step = fold * g.axes[-1].stride
    if not _folds_apart(problem):
        return step if fold > 1 else 1
    for block in range(1, step):
        channels = block * g.channels
        poor = _misaligned(problem, channels) or _too_few_channels(problem, channels)
        if step % block == 0 and not poor and (fold == 1 or step // block <= MAX_STRIDE):
            return block
    return step if g.axes[-1].window >= g.axes[-1].stride or fold > 1 else 1


def _wants_more(problem: Problem, fold: int) -> bool:
    g = problem.geometry
    block = _x_block(problem, fold)
    channels, features = block * g.channels, fold * g.features
    if _misaligned(problem, channels) or _misaligned(problem, features):
        return True
    if not problem.large:
        return False
    if not _folds_apart(problem):
        return max(channels, features) * problem.dtype.itemsize <= _TILE
    if _too_few_channels(problem, channels):
        return features <= _TILE
    if 2 * fold * g.axes[-1].stride > MAX_STRIDE * block:
        return False
    if problem.op == "wgrad":
        return features < _TILE // 2
    return features <= (_TILE if fold == g.axes[-1].stride == 1 else _TILE // 2)
