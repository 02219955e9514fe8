"""Which family of engines a problem is stated for, and which others may compete.

The rewrites, the layout of w, the workspace and the tuner all follow this one decision.
"""

from typing import NamedTuple

import jax.numpy as jnp

from .._model.geometry import MAX_THIN, ceil_div
from .._model.problem import Problem

# Beyond this many products for each element of the wide side, tensor cores win even on a rewrite
# that is mostly zeros: from the first if that rewrite is cheap, and always from the second.
_FEW_THIN_PRODUCTS = 18
_MAX_THIN_PRODUCTS = 48

_MIN_BANDED_TAPS = 49  # Or a row of
_MIN_BANDED_COLUMNS = 15
# banded.cu keeps each row of the window in shared memory, with this many more columns.
_BAND_MARGIN = 24
_MAX_BAND_WORDS = 31 * (31 + _BAND_MARGIN)
_MAX_BANDED_COLUMNS = 512
_AMPERE = 80
_FAST_TENSOR_CORES = 8  # As `tensor_speed`. Slower ones may not repay a band's zeros.

_SLAB = 32  # hopper.cu takes channels this many at a time.
NARROW = 64
ALIGNED = 8  # Its channels are a multiple of this.
_MAX_HOPPER_TAPS = 27
_MAX_WIDE_TAPS = 64  # For a float32 dw of each copy, which cuDNN is slow at.
_MAX_HOPPER_STRIDE = 2
_STAGE_BYTES = 83 * 1024  # The shared memory that the weights must leave for tiles.
# A block of hopper.cu sums whole copies, so fewer than this leave the GPU idle.
_MIN_HOPPER_COPIES = 32

# A copy that moves this many bytes, or has this many products, hides its own launch.
_LONE_COPY_BYTES = 2**22
_LONE_COPY_PRODUCTS = 2**29
# cuDNN is fast at 16-bit groups of these widths, while a lone copy's last tiles leave the GPU idle.
_FAST_WIDTHS = {32, 64}
_FAST_GROUPS_FACTOR = 16
_THIN_GROUP = 8
# Beyond these, cuDNN has few engines for groups, and few that work without copies.
_MAX_GROUP_WIDTH = 128
MAX_ORDINARY_TAPS = 32

_COMPOSED = ("separate", "split", "stacked", "summed")
_CUDNN = ("cudnn", "cudnn_fused")  # A bare plan first: it is never far from the best.


class Route(NamedTuple):
    stencil: bool  # It keeps its shape for stencil.cu.
    hopper: bool  # Its weights are few enough for hopper.cu to beat any folded form in cuDNN.
    copies_apart: bool  # A wgrad's copies stay in the batch, for hopper.cu.
    families: tuple[str, ...]  # The one that it is stated for comes first.

    @property
    def ours(self) -> bool:
        """Our kernels read w as JAX stores it; cuDNN wants the features first."""
        return self.stencil or self.hopper or self.copies_apart


def route(problem: Problem) -> Route:
    if problem.implementation == "cudnn":
        return Route(False, False, False, _CUDNN)
    stencil, hopper, apart = suits_stencil(problem), suits_hopper(problem), _apart(problem)
    lead: tuple[str, ...] = ("stencil",) if stencil else ("hopper",) if hopper or apart else ()
    outsiders: tuple[str, ...] = ()
    if suits_banded(problem):
        fast = problem.architecture.tensor_speed >= _FAST_TENSOR_CORES
        lead = ("banded", "stencil") if fast else ("stencil", "banded")
    if not lead and problem.architecture.tma_and_wgmma:
        outsiders = ("hopper",) * problem.large + ("streamed",)
    cudnn = _CUDNN * (problem.dtype.name in problem.architecture.cudnn_dtypes)
    families = (*lead, *_COMPOSED, *cudnn, *outsiders, "direct")
    return Route(stencil, hopper, apart, families)


def families_with_gate(problem: Problem) -> tuple[str, ...]:
    """A gate's pass has the place that the moments' has."""
    return tuple("gating" if name == "summed" else name for name in route(problem).families)


def suits_stencil(problem: Problem) -> bool:
    g = problem.geometry
    if problem.implementation is not None or problem.dtype == jnp.float64:
        return False
    if problem.channelwise or (g.channels == 1 and g.features <= MAX_THIN):
        return True
    thin, wide = sorted((g.channels, g.features))
    if g.copies > 1 or not g.thin:
        return False
    if wide <= MAX_THIN or not problem.tensor_cores:
        return True
    return thin * g.taps <= (_FEW_THIN_PRODUCTS if _widens_cheaply(problem) else _MAX_THIN_PRODUCTS)


def suits_banded(problem: Problem) -> bool:
    g = problem.geometry
    columns = g.axes[-1].window
    return (
        g.channels == g.features == g.groups
        and (g.taps >= _MIN_BANDED_TAPS or columns >= _MIN_BANDED_COLUMNS)
        and g.taps // columns * (columns + _BAND_MARGIN) <= _MAX_BAND_WORDS
        and columns <= _MAX_BANDED_COLUMNS
        and g.rank <= 2
        and g.channels % ALIGNED == 0
        and all(
            a.stride == a.dilation == 1 and max(a.pad_low, a.pad_high) < a.window for a in g.axes
        )
        and problem.dtype.itemsize == 2
        and problem.architecture.capability >= _AMPERE
        and problem.implementation is None
    )


def _widens_cheaply(problem: Problem) -> bool:
    """By a fold that is a free reshape, or by space-to-depth on the thin side."""
    g = problem.geometry
    last, steps = g.axes[-1], {(axis.stride, axis.dilation) for axis in g.axes}
    whole_slabs = max(g.channels, g.features) % _SLAB == 0
    in_our_kernels = problem.dtype.itemsize == 2 or problem.architecture.tma_and_wgmma
    if not (problem.large and in_our_kernels and g.rank == 2 and whole_slabs):
        return False
    patches = all(a.stride == a.window > 1 and a.dilation == 1 and not a.pad_low for a in g.axes)
    if patches or steps == {(2, 1)}:
        return g.channels < g.features and not _forces_stencil(problem)
    return steps == {(1, 1)} and last.x % problem.vector == last.y % problem.vector == 0


def _forces_stencil(problem: Problem) -> bool:
    return any(name.startswith("stencil") for _, name in problem.options.engines)


def hopper_can_take(problem: Problem, taps: int = _MAX_HOPPER_TAPS) -> bool:
    g = problem.geometry
    return (
        problem.implementation is None
        and problem.architecture.tma_and_wgmma
        and problem.large
        and not _forces_stencil(problem)
        and (problem.dtype.itemsize == 2 or (problem.tensor_cores and g.copies == 1))
        and not suits_stencil(problem)
        and (g.groups == 1 or g.group_channels % 16 == g.group_features % 16 == 0)
        and g.taps <= taps
        and all(axis.stride <= _MAX_HOPPER_STRIDE for axis in g.axes)
    )


def suits_hopper(problem: Problem) -> bool:
    g = problem.geometry
    narrow, wide = sorted(ceil_div(n, _SLAB) * _SLAB for n in (g.group_channels, g.group_features))
    room = (problem.architecture.shared_bytes - _STAGE_BYTES) // (1 if narrow <= NARROW else 2)
    fits = g.taps * narrow * wide * problem.dtype.itemsize <= room
    return fits and g.copies == 1 and hopper_can_take(problem)


def _apart(problem: Problem) -> bool:
    g = problem.geometry
    return (
        problem.op == "wgrad"
        and hopper_can_take(problem, _MAX_WIDE_TAPS if problem.wide else _MAX_HOPPER_TAPS)
        and problem.options.engine("wgrad") != "matmul"
        and problem.options.workspace_limit is None
        and g.copies >= _MIN_HOPPER_COPIES
        and g.groups == 1
        and g.channels % problem.vector == g.features % problem.vector == 0
    )


def runs_each_copy(problem: Problem) -> bool:
    """Whether copies run one after another, rather than as the groups of one convolution."""
    g = problem.geometry
    if g.copies == 1 or problem.channelwise or _apart(problem):
        return False
    if _has_no_grouped_engine(problem):
        return True
    moved = (g.size("x") + g.size("y")) * problem.dtype.itemsize
    products = g.size("y") * g.taps * g.group_channels
    fast = problem.dtype.itemsize == 2 and {g.group_channels, g.group_features} <= _FAST_WIDTHS
    enough = _LONE_COPY_PRODUCTS * (_FAST_GROUPS_FACTOR if fast else 1)
    return max(moved / _LONE_COPY_BYTES, products / enough) >= g.copies


def _has_no_grouped_engine(problem: Problem) -> bool:
    """cuDNN has no tensor cores for the strided 3D dgrad of wide groups."""
    g = problem.geometry
    strided = problem.op == "dgrad" and g.rank == 3 and any(axis.stride > 1 for axis in g.axes)
    wide = max(g.group_channels, g.group_features) > _MAX_GROUP_WIDTH
    return strided and wide and problem.tensor_cores


def splits_groups(problem: Problem) -> bool:
    """Whether groups are so badly served that moving them apart, a pass each way, is worth it."""
    g = problem.geometry
    if g.groups == 1 or problem.channelwise or not problem.tensor_cores or suits_hopper(problem):
        return False
    apart = problem.but(geometry=g.groups_as_copies())
    if problem.wide and g.group_channels >= _SLAB and _apart(apart):
        return True
    if _has_no_grouped_engine(problem):
        return True
    thin = g.group_channels < _THIN_GROUP and g.group_features >= _SLAB
    slow = thin and (
        g.depthwise or problem.dtype.itemsize == 4 or any(axis.stride > 1 for axis in g.axes)
    )
    # cuDNN may have no 16-bit tensor-core engine at all for these.
    width = max(g.group_channels, g.group_features)
    long = g.taps > MAX_ORDINARY_TAPS and width > NARROW
    wide = problem.op == "wgrad" and g.taps > 1 and width > _MAX_GROUP_WIDTH
    return (slow or ((long or wide) and problem.dtype.itemsize == 2)) and runs_each_copy(apart)
