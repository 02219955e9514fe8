"""How much scratch memory a call asks XLA for. Engines that need more are left out."""

from math import lcm

from .._model.geometry import ceil_div
from .._model.problem import Problem
from .kernel_rules import suits_hopper

_MIB = 2**20
# The best engines for large dense layers need 16 MiB or less.
_USUAL = 24 * _MIB
_MULTIPROCESSORS = 144  # Of the largest Hopper. Each may hold a partial sum of all of dw.
_PARTIAL_SUMS = 4 * _MIB
_MAX_PARTIAL_ROWS = 1024


def _bytes(problem: Problem) -> tuple[int, int, int]:
    size = problem.geometry.size
    item = problem.dtype.itemsize
    return size("x") * item, size("w") * item, size("y") * item


def _copies_groups(problem: Problem) -> bool:
    """Whether cuDNN's good engines may need copies in which each group is padded to whole tiles."""
    g = problem.geometry
    if g.groups == 1 or g.depthwise:
        return False
    return any(width != 32 and width % 64 for width in (g.group_channels, g.group_features))


def for_convolution(problem: Problem) -> int:
    x, w, y = _bytes(problem)
    wanted = min(_USUAL, _MIB + 8 * (x + w + y))
    if suits_hopper(problem):
        wanted = min(wanted, _MIB + _MULTIPROCESSORS * 4 * problem.geometry.size("w"))
    if not problem.tensor_cores:
        # The engines that do without tensor cores work on channel-first copies.
        wanted += x + w + y
    elif _copies_groups(problem):
        wanted += 2 * (x + w + y)
    elif problem.geometry.copies > 1:
        # Without Hopper's kernel they are rearranged into groups, in about four rounds.
        wanted = max(wanted, (x + w + y) // 2)
    elif problem.op == "wgrad":
        wanted = max(wanted, _MIB + 4 * problem.geometry.size("w"))
    limit = problem.options.workspace_limit
    return wanted if limit is None else min(wanted, limit)


def for_backward(problem: Problem) -> int:
    """Room for the separate passes, in case they win. Their dz is no more limited than a call's."""
    g, item = problem.geometry, problem.dtype.itemsize
    dz = ceil_div(g.size(problem.result) * item, 256) * 256 * (problem.activation != "identity")
    one_row = for_bias_grad(1, 1, g.shape(problem.result)[-1], item)
    return dz + max(for_convolution(problem.making("w")), one_row)


def for_bias_grad(copies: int, rows: int, features: int, item_size: int) -> int:
    row = copies * lcm(features, 16 // item_size) * max(4, item_size)
    return row * max(1, min(_PARTIAL_SUMS // row, _MAX_PARTIAL_ROWS, rows))
