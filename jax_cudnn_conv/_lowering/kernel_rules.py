"""Which problems are left in their own shape for our kernels: stencil.cu and hopper.cu."""

import jax.numpy as jnp

from .._model.activations import ACTIVATIONS
from .._model.geometry import ceil_div
from .._model.problem import Problem

_MAX_THIN = 4
# Beyond this many products for each element of the wide side, tensor cores win even on a rewrite
# that is mostly zeros: from the first if that rewrite is cheap, and always from the second.
_FEW_THIN_PRODUCTS = 18
_MAX_THIN_PRODUCTS = 48
_MAX_ONE_PASS_TAPS = 49
_MAX_RECOMPUTED_TAPS = 8

_NARROW = 64
_MAX_HOPPER_TAPS = 27
_MAX_HOPPER_STRIDE = 2
_RESIDENT_WEIGHT_BYTES = 144 * 1024
_MAX_GATHERED_WEIGHTS = 8 * 9 * 64 * 64  # What the registers of eight blocks hold.
# A block of hopper.cu sums whole copies, so fewer than this leave the GPU idle.
_MIN_HOPPER_COPIES = 32


def suits_stencil(problem: Problem) -> bool:
    g = problem.geometry
    if problem.implementation is not None or problem.dtype == jnp.float64:
        return False
    if g.depthwise and (g.groups > 1 or g.features <= _MAX_THIN):
        return True
    thin, wide = sorted((g.channels, g.features))
    if g.groups > 1 or g.copies > 1 or thin > _MAX_THIN:
        return False
    if wide <= _MAX_THIN or not problem.tensor_cores:
        return True
    return thin * g.taps <= (_FEW_THIN_PRODUCTS if _widens_cheaply(problem) else _MAX_THIN_PRODUCTS)


def _widens_cheaply(problem: Problem) -> bool:
    """By a fold that is a free reshape, or by space-to-depth on the thin side."""
    g = problem.geometry
    last, steps = g.axes[-1], {(axis.stride, axis.dilation) for axis in g.axes}
    whole_slabs = max(g.channels, g.features) % 32 == 0
    if not (problem.large and problem.dtype.itemsize == 2 and g.rank == 2 and whole_slabs):
        return False
    if steps == {(2, 1)}:
        return g.channels < g.features and not _forces_stencil(problem)
    return steps == {(1, 1)} and last.x % problem.vector == last.y % problem.vector == 0


def _forces_stencil(problem: Problem) -> bool:
    return any(name.startswith("stencil") for _, name in problem.options.engines)


def _hopper_can_take(problem: Problem) -> bool:
    g = problem.geometry
    return (
        problem.implementation is None
        and problem.large
        and not _forces_stencil(problem)
        and (problem.dtype.itemsize == 2 or (problem.tensor_cores and problem.op != "wgrad"))
        and not (suits_stencil(problem) or (g.groups > 1 and g.depthwise))
        and (g.groups == 1 or g.group_channels % 16 == g.group_features % 16 == 0)
        and g.taps <= _MAX_HOPPER_TAPS
        and all(axis.stride <= _MAX_HOPPER_STRIDE for axis in g.axes)
    )


def suits_hopper(problem: Problem) -> bool:
    """Whether its weights are few enough for hopper.cu to beat any folded form in cuDNN."""
    g = problem.geometry
    narrow, wide = sorted(ceil_div(n, 32) * 32 for n in (g.group_channels, g.group_features))
    room = _RESIDENT_WEIGHT_BYTES if narrow <= _NARROW else _RESIDENT_WEIGHT_BYTES // 2
    fits = g.taps * narrow * wide * problem.dtype.itemsize <= room
    return fits and g.copies == 1 and _hopper_can_take(problem)


def keeps_copies_apart(problem: Problem) -> bool:
    """Whether a wgrad's copies stay in the batch, for hopper.cu, rather than becoming groups."""
    g = problem.geometry
    return (
        problem.op == "wgrad"
        and _hopper_can_take(problem)
        and problem.options.engine("wgrad") != "matmul"
        and problem.options.workspace_limit is None
        and g.copies >= _MIN_HOPPER_COPIES
        and g.groups == 1
        and g.channels % problem.vector == g.features % problem.vector == 0
    )


def has_one_pass_backward(problem: Problem, sums: bool) -> bool:
    """Whether a kernel may do more of the backward pass at once than one of its three parts."""
    g = problem.geometry
    if (
        any(problem.options.engine(op) for op in ("dgrad", "wgrad"))
        or problem.lax_reason
        or g.empty
    ):
        return False
    if suits_stencil(problem):
        return problem.op == "fprop" and g.rank <= 2 and g.taps <= _MAX_ONE_PASS_TAPS
    wgrad = problem.making("w")
    forms_dz = problem.op == "fprop" and (sums or problem.activation != "identity")
    modest = g.copies == 1 and g.size("w") <= _MAX_GATHERED_WEIGHTS * g.groups
    return suits_hopper(wgrad) or (forms_dz and modest and _hopper_can_take(wgrad))


def recomputes_preactivation(problem: Problem) -> bool:
    """A short 1D depthwise window costs less to apply again than its result does to store."""
    g = problem.geometry
    return (
        ACTIVATIONS[problem.activation].saves_preactivation
        and suits_stencil(problem)
        and has_one_pass_backward(problem, sums=False)
        and g.rank == 1
        and g.channels == g.features == g.groups
        and g.axes[0].stride == 1
        and g.taps <= _MAX_RECOMPUTED_TAPS
    )
