"""Which problems are left in their own shape for the kernels of cuda/kernels/stencil.cu."""

import jax.numpy as jnp

from ._activations import ACTIVATIONS
from ._problem import Problem

_MAX_THIN = 4
# Beyond this many products for each element of the wide side, tensor cores win even on a rewrite
# that is mostly zeros: from the first if that is a free reshape, and always from the second.
_FEW_THIN_PRODUCTS = 18
_MAX_THIN_PRODUCTS = 48
_MAX_ONE_PASS_TAPS = 49
_MAX_RECOMPUTED_TAPS = 8


def suits_kernels(problem: Problem) -> bool:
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
    return thin * g.taps <= (_FEW_THIN_PRODUCTS if _folds_freely(problem) else _MAX_THIN_PRODUCTS)


def _folds_freely(problem: Problem) -> bool:
    g = problem.geometry
    last = g.axes[-1]
    return (
        problem.large
        and problem.dtype.itemsize == 2
        and g.rank == 2
        and max(g.channels, g.features) % 32 == 0
        and all(axis.stride == axis.dilation == 1 for axis in g.axes)
        and last.x % problem.vector == last.y % problem.vector == 0
    )


def has_one_pass_backward(problem: Problem) -> bool:
    """Whether one kernel may be able to hold all of w and dw in registers."""
    g = problem.geometry
    forced = any(problem.options.engine(op) for op in ("dgrad", "wgrad"))
    return (
        problem.op == "fprop"
        and not (forced or problem.lax_reason or g.empty)
        and suits_kernels(problem)
        and g.rank <= 2
        and g.taps <= _MAX_ONE_PASS_TAPS
    )


def recomputes_preactivation(problem: Problem) -> bool:
    """A short 1D depthwise window costs less to apply again than its result does to store."""
    g = problem.geometry
    return (
        ACTIVATIONS[problem.activation].saves_preactivation
        and has_one_pass_backward(problem)
        and g.rank == 1
        and g.channels == g.features == g.groups
        and g.axes[0].stride == 1
        and g.taps <= _MAX_RECOMPUTED_TAPS
    )
