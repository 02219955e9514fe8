"""The convolutions in lax: for other platforms, and for what cuDNN cannot take."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._model.dtypes import sum_dtype
from .._model.geometry import dilated
from .._model.problem import Problem
from .._model.rivals import fits_in_a_loop
from .lax_steps import Operands, apply_prologue, convolve_nothing, finish_epilogue
from .rewrites import run_restated
from .rewrites.padding import crop, write_out_borders, write_out_padding
from .rewrites.space_to_depth import unshuffle

_PRODUCT_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)  # In float64 XLA's own are slower.


def convolve(
    problem: Problem, a: Array, b: Array, operands: Operands, *, on_gpu: bool = False
) -> list[Array]:
    if problem.geometry.empty:
        return convolve_nothing(problem, operands)
    problem, a, b = apply_prologue(problem, a, b)
    # CPU lax gets some negative padding wrong, and padding beyond the window is that in dgrad.
    rewrites = (unshuffle, write_out_borders, crop, write_out_padding)
    if restated := next(filter(None, (rewrite(problem) for rewrite in rewrites)), None):
        return run_restated(problem, restated, a, b, operands, partial(convolve, on_gpu=on_gpu))
    if on_gpu and fits_in_a_loop(problem.geometry):
        return finish_epilogue(problem, 0, [_in_a_loop(problem, a, b)], operands)
    # On a GPU, 16-bit sums are float32 already.
    dtype = problem.dtype if on_gpu and not problem.wide else sum_dtype(problem.dtype)
    a, b = a.astype(dtype), b.astype(dtype)
    as_product = problem.geometry.is_product and dtype in _PRODUCT_DTYPES
    linear = partial(_product if as_product else _linear, problem)
    if len(a) == 1:
        stacked = linear(a[0], b[0])[None]
    elif on_gpu and not as_product:
        stacked = _as_groups(problem, a, b)
    else:
        stacked = jax.vmap(linear)(a, b)
    return finish_epilogue(problem, 0, [stacked], operands)


def _in_a_loop(problem: Problem, a: Array, b: Array) -> Array:
    """As a sum, which XLA joins to its neighbours and need not tune."""
    g = problem.geometry
    sizes = {"x": (g.batch, g.channels, 1), "w": (1, g.channels, g.features)}
    sizes["y"] = (g.batch, 1, g.features)
    dtype = jnp.promote_types(sum_dtype(problem.dtype), problem.result_dtype)
    a, b = (
        array.reshape(g.copies, *sizes[role]).astype(dtype)
        for role, array in zip(problem.operands, (a, b))
    )
    return (a * b).sum({"w": 1, "y": 2, "x": 3}[problem.result]).reshape(problem.result_shape)


def _as_groups(problem: Problem, a: Array, b: Array) -> Array:
    """XLA would give cuDNN a mapped wgrad as a much slower fprop. On a CPU, this form lets a NaN
    reach the other copies."""
    g = problem.geometry
    operands = (lax.collapse(jnp.moveaxis(array, 0, -2), -2) for array in (a, b))
    result = _linear(problem.but(geometry=g.copies_as_groups()), *operands)
    return jnp.moveaxis(result.reshape(*result.shape[:-1], g.copies, -1), -2, 0)


def _product(problem: Problem, a: Array, b: Array) -> Array:
    """XLA gives a 1x1 convolution to cuDNN, which is slower than cuBLAS without tensor cores."""
    positions = tuple(range(a.ndim - 1))
    if problem.op == "wgrad":
        summed = positions, positions
    else:
        b, summed = b.reshape(b.shape[-2:]), ((a.ndim - 1,), (int(problem.op == "dgrad"),))
    dtype = jnp.promote_types(a.dtype, problem.result_dtype)
    result = lax.dot_general(a, b, (summed, ((), ())), problem.precision, dtype)
    return result.reshape(problem.result_shape[1:])


def _linear(problem: Problem, a: Array, b: Array) -> Array:
    """The gradients are written out, since JAX transposes a product of integers into booleans."""
    g = problem.geometry
    *spatial, last = range(1, g.rank + 2)
    data, weights = (0, last, *spatial), (last, last - 1, *range(g.rank))
    strides, dilation = [axis.stride for axis in g.axes], [axis.dilation for axis in g.axes]
    conv = partial(
        lax.conv_general_dilated,
        precision=problem.precision,
        preferred_element_type=jnp.promote_types(a.dtype, problem.result_dtype),
    )
    numbers = lax.ConvDimensionNumbers(data, weights, data)
    if problem.op == "fprop":
        padding = [(axis.pad_low, axis.pad_high) for axis in g.axes]
        return conv(a, b, strides, padding, None, dilation, numbers, g.groups)
    # How far x and its low padding reach beyond the last output's first tap.
    beyond = [axis.x + axis.pad_low - dilated(axis.y, axis.stride) for axis in g.axes]
    if problem.op == "dgrad":
        padding = [(axis.reach - 1 - axis.pad_low, n) for axis, n in zip(g.axes, beyond)]
        if g.groups > 1:
            b = lax.collapse(b.reshape(*b.shape[:-1], g.groups, -1).swapaxes(-2, -3), -3, -1)
        numbers = numbers._replace(rhs_spec=(last - 1, last, *range(g.rank)))
        w = lax.rev(b, range(g.rank))
        return conv(a, w, [1] * g.rank, padding, strides, dilation, numbers, g.groups)
    padding = [(axis.pad_low, axis.reach - 1 - n) for axis, n in zip(g.axes, beyond)]
    by_channel = (last, 0, *spatial)
    numbers = lax.ConvDimensionNumbers(by_channel, by_channel, (last - 1, last, *range(g.rank)))
    return conv(a, b, dilation, padding, None, strides, numbers, 1, g.groups)
