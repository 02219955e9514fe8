"""The convolutions in lax: for other platforms, and for what cuDNN cannot take."""

from functools import partial

import jax
from jax import Array, lax

from .._model.dtypes import sum_dtype
from .._model.problem import Problem
from .lax_steps import Operands, apply_prologue, convolve_nothing, finish_epilogue
from .rewrites import run_restated
from .rewrites.padding import crop, write_out_borders, write_out_padding


def convolve(
    problem: Problem, a: Array, b: Array, operands: Operands, *, widen: bool = True
) -> list[Array]:
    """`widen` makes 16-bit sums float32, which on a GPU they are already."""
    if problem.geometry.empty:
        return convolve_nothing(problem, operands)
    problem, a, b = apply_prologue(problem, a, b)
    # CPU lax gets some negative padding wrong, and padding beyond the window is that in dgrad.
    if restated := write_out_borders(problem) or crop(problem) or write_out_padding(problem):
        return run_restated(problem, restated, a, b, operands, partial(convolve, widen=widen))
    dtype = sum_dtype(problem.dtype) if widen or problem.wide else problem.dtype
    a, b = a.astype(dtype), b.astype(dtype)
    linear = partial(_linear, problem)
    stacked = linear(a[0], b[0])[None] if len(a) == 1 else jax.vmap(linear)(a, b)
    return finish_epilogue(problem, 0, [stacked], operands)


def _linear(problem: Problem, a: Array, b: Array) -> Array:
    g = problem.geometry
    spatial = range(1, g.rank + 1)
    channel_last = (0, g.rank + 1, *spatial)
    fprop = partial(
        lax.conv_general_dilated,
        window_strides=[axis.stride for axis in g.axes],
        padding=[(axis.pad_low, axis.pad_high) for axis in g.axes],
        rhs_dilation=[axis.dilation for axis in g.axes],
        dimension_numbers=lax.ConvDimensionNumbers(
            channel_last, (g.rank + 1, g.rank, *range(g.rank)), channel_last
        ),
        feature_group_count=g.groups,
        precision=problem.precision,
    )
    if problem.op == "fprop":
        return fprop(a, b)
    result = jax.ShapeDtypeStruct(g.shape(problem.result)[1:], a.dtype)
    if problem.op == "dgrad":
        return jax.linear_transpose(lambda x: fprop(x, b), result)(a)[0]
    return jax.linear_transpose(lambda w: fprop(a, w), result)(b)[0]
