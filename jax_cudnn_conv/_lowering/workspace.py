"""How much scratch memory a call asks XLA for. Engines that need more are left out."""

from math import lcm, prod

from .._model.geometry import Role, ceil_div
from .._model.problem import Problem
from .._model.steps import Extent, only_adds
from .route import MAX_ORDINARY_TAPS, route

_MIB = 2**20
_SMALL = 48 * _MIB
_PARTIAL_SUMS = 4 * _MIB
_MAX_PARTIAL_ROWS = 1024
_PART_ALIGNMENT = 256
_MAX_HALO_DILATION = 4  # Beyond it a tile of hopper.cu may not fit with its halo.


def _bytes(problem: Problem, role: Role) -> int:
    return problem.geometry.size(role) * problem.dtype.itemsize


def room_for(problem: Problem, role: Role) -> int:
    return ceil_div(_bytes(problem, role), _PART_ALIGNMENT) * _PART_ALIGNMENT


def _copies_groups(problem: Problem) -> bool:
    """Whether cuDNN's good engines may need copies of each group, padded to whole tiles."""
    g = problem.geometry
    if g.groups == 1 or problem.channelwise:
        return False
    strided = any(axis.stride > 1 for axis in g.axes)
    widths = {g.group_channels, g.group_features}
    if widths <= {32, 64} and route(problem).hopper:
        return False
    # Without that room, all that is left may be an engine that is 200 times slower.
    return strided or g.taps > MAX_ORDINARY_TAPS or widths not in ({32}, {64}, {128})


def _copies_for_tf32(problem: Problem, operands: int) -> bool:
    """cuDNN's TF32 engines from before Hopper work on copies. They may be all that Hopper is
    offered too, for a grouped or dilated layer, a large window or stride, or a small wgrad."""
    g = problem.geometry
    dilation = max(axis.dilation for axis in g.axes)
    grouped = g.groups > 1 and not problem.channelwise
    small = problem.op == "wgrad" and operands <= _SMALL
    far = problem.op == "dgrad" and any(axis.stride > 2 for axis in g.axes)
    unusual = dilation > 1 or grouped or small or far or g.taps > MAX_ORDINARY_TAPS
    on_hopper_too = unusual and (not route(problem).hopper or dilation > _MAX_HALO_DILATION)
    tf32 = problem.tensor_cores and problem.dtype.itemsize == 4 and not route(problem).stencil
    return tf32 and (problem.architecture.tf32_copies or on_hopper_too)


def for_convolution(problem: Problem, moments: Extent | None = None) -> int:
    operands = _bytes(problem, "x") + _bytes(problem, "w") + _bytes(problem, "y")
    float32_dw = 4 * problem.geometry.size("w")
    usual = problem.architecture.workspace_mib * _MIB
    wanted = min(usual * (2 if problem.wide and problem.op == "wgrad" else 1), _MIB + 8 * operands)
    if route(problem).hopper:
        # Each multiprocessor may hold a partial sum of all of dw.
        wanted = min(wanted, _MIB + problem.architecture.multiprocessors * float32_dw)
    if not problem.tensor_cores and "cudnn" in route(problem).families:
        # The engines that do without tensor cores work on channel-first copies.
        wanted += operands
    elif _copies_groups(problem):
        wanted += 2 * operands
    elif problem.geometry.copies > 1:
        # Without Hopper's kernel they are rearranged into groups, in about four rounds.
        wanted = max(wanted, operands // 2)
    elif problem.op == "wgrad":
        wanted = max(wanted, _MIB + float32_dw * (1 + problem.wide))
    if _copies_for_tf32(problem, operands) and not _copies_groups(problem):
        wanted += operands
    if moments:
        _, batch, *spatial, features = problem.result_shape
        matrices = batch if moments == "sample" else 1
        rows = batch // matrices * prod(spatial)
        wanted = max(wanted, 2 * for_sums(matrices, rows, features, problem.dtype.itemsize))
    if problem.prologue:
        wanted += room_for(problem, problem.prologue_of)  # In case it is faster apart.
    limit = problem.options.workspace_limit
    return wanted if limit is None else min(wanted, limit)


def for_backward(problem: Problem) -> int:
    """Room for the separate passes, in case they win. Their dz is no more limited than a call's."""
    dz = 0 if only_adds(problem.epilogue) else room_for(problem, problem.result)
    one_row = for_sums(1, 1, problem.result_shape[-1], problem.dtype.itemsize)
    return dz + max(for_convolution(problem.weight_gradient()), one_row)


def for_sums(matrices: int, rows: int, features: int, item_size: int) -> int:
    row = matrices * lcm(features, 16 // item_size) * max(4, item_size)
    return row * max(1, min(_PARTIAL_SUMS // row, _MAX_PARTIAL_ROWS, rows))
