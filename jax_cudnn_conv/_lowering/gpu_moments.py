"""A convolution and the moments of its result, as one call on an NVIDIA GPU."""

from collections.abc import Sequence
from functools import partial

from jax import Array

from .._model.problem import Problem
from .._model.steps import Extent
from . import gpu_path
from .borders import corrects_borders
from .concatenated import last_part
from .fusing import sums_as_it_writes
from .lax_steps import Operands
from .rewrites import REWRITES, Rewrite
from .rewrites.restatement import is_view
from .slicing import slice_up


def convolve(
    problem: Problem,
    a: Array,
    w: Array,
    operands: Operands,
    extent: Extent,
    *,
    devices: int,
    rewrites: Sequence[Rewrite] = REWRITES,
) -> list[Array] | None:
    """The result, its sums and those of its squares. None if a pass of their own is better."""
    if problem.lax_reason or problem.geometry.empty or corrects_borders(problem):
        return None
    if problem.parts:
        run = partial(gpu_path.convolve, devices=devices)
        problem, a, w, operands = last_part(problem, a, w, operands, run)
    for index, rewrite in enumerate(rewrites):
        if restatement := rewrite(problem):
            inner = problem.but(geometry=restatement.geometry)
            if inner.result_shape != problem.result_shape:
                return None
            if not is_view(getattr(restatement, problem.result), problem.result_shape):
                return None
            a, w = (getattr(restatement, role)(x) for role, x in zip(problem.operands, (a, w)))
            rest = rewrites[index + 1 :]
            return convolve(inner, a, w, operands, extent, devices=devices, rewrites=rest)
    slicing = slice_up(problem, devices)
    if not (slicing and sums_as_it_writes(problem, extent)):
        return None
    return gpu_path.call(slicing, a, w, operands, extent)
