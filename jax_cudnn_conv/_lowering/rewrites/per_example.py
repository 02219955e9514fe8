"""Per-example weight gradients as one batched matrix product of x's patches with dy.

The general way, one grouped wgrad, is what `Slicing` makes of copies. It has to move the examples
of x, dy and dw next to the channels, so this one wins while the patches are about as small.
"""

from itertools import product

import jax.numpy as jnp
from jax import Array, lax

from ..._model.dtypes import sum_dtype
from ..._model.problem import Problem
from ..route import route
from .restatement import pad_axes

_MAX_TAPS = 64


def uses_matrix_products(problem: Problem) -> bool:
    g = problem.geometry
    if problem.op != "wgrad" or g.copies == 1 or g.groups > 1 or g.taps > _MAX_TAPS:
        return False
    if problem.implementation is not None or problem.options.engine("wgrad") not in ("", "matmul"):
        return False
    if g.pads_with_x or (g.taps > 1 and route(problem).copies_apart):
        return False
    patches = g.size("y") // g.features * g.taps * g.channels
    return g.taps == 1 or patches <= g.size("x") + g.size("y") + g.size("w")


def matrix_products(problem: Problem, x: Array, dy: Array) -> Array:
    g = problem.geometry
    padded = pad_axes(x, 2, [(axis.pad_low, axis.pad_high) for axis in g.axes])
    shifted = []
    for tap in product(*(range(axis.window) for axis in g.axes)):
        starts = [k * axis.dilation for k, axis in zip(tap, g.axes)]
        ends = [start + (axis.y - 1) * axis.stride + 1 for start, axis in zip(starts, g.axes)]
        strides = (1, 1, *(axis.stride for axis in g.axes), 1)
        shifted.append(
            lax.slice(padded, (0, 0, *starts, 0), (g.copies, g.batch, *ends, g.channels), strides)
        )
    dw = jnp.einsum(
        "epc,epk->eck",
        jnp.concatenate(shifted, -1).reshape(g.copies, -1, g.taps * g.channels),
        dy.reshape(g.copies, -1, g.features),
        precision=problem.precision,
        preferred_element_type=sum_dtype(problem.dtype),
    )
    return dw.astype(problem.result_dtype).reshape(g.shape("w"))
