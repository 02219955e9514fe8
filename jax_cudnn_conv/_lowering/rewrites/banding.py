"""A large depthwise window that banded.cu cannot take, as banded matrix products in cuDNN.

Each channel becomes a group whose channels are a block of pixels from one row.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..._model.geometry import Geometry, ceil_div
from ..._model.problem import Problem
from ..route import suits_banded
from .blocking import blocked_axis, toeplitz, with_lead
from .restatement import Restatement, pad_axes

_BLOCK = 64
_MOVE_COST = 50  # Of moving an element, in products on the CUDA cores.


def band_rows(problem: Problem) -> Restatement | None:
    g = problem.geometry
    if not g.channels == g.features == g.groups or g.rank != 2 or problem.dtype.itemsize != 2:
        return None
    if any(axis.stride > 1 or axis.dilation > 1 for axis in g.axes) or problem.implementation:
        return None
    if not problem.tensor_cores or suits_banded(problem):
        return None
    restatement = _banded(g)
    new = restatement.geometry
    products = new.size("y") * new.taps * _BLOCK
    moved = new.size("x") + new.size("w") + new.size("y")
    cost = products / problem.architecture.tensor_speed + moved * _MOVE_COST
    return restatement if problem.large and cost < g.size("y") * g.taps else None


def _banded(g: Geometry) -> Restatement:
    rows, columns = g.axes
    if max(columns.x, columns.y) <= _BLOCK:
        lead, new = 0, blocked_axis(columns, _BLOCK, _BLOCK)._replace(window=1, pad_low=0)
    else:
        lead = columns.pad_low % _BLOCK
        new = blocked_axis(with_lead(columns, lead), _BLOCK, _BLOCK)

    def blocks_within_channels(array: Array, lead: int) -> Array:
        count = ceil_div(array.shape[3] + lead, _BLOCK)
        padded = pad_axes(array, 3, [(lead, count * _BLOCK - lead - array.shape[3])])
        split = padded.reshape(*array.shape[:3], count, _BLOCK, g.channels)
        return lax.collapse(split.swapaxes(-1, -2), 4)

    def band(w: Array) -> Array:
        bands = toeplitz(
            w[:, :, :, 0].swapaxes(2, 3), with_lead(columns, lead), new, _BLOCK, _BLOCK
        )
        return jnp.moveaxis(lax.collapse(bands, 2, 4), 2, -1).reshape(
            g.copies, rows.window, new.window, _BLOCK, -1
        )

    def per_pixel(bias: Array) -> Array:
        return jnp.repeat(bias, _BLOCK, -1)

    width = g.channels * _BLOCK
    return Restatement(
        g.but(axes=(rows, new), channels=width, features=width, isolated_groups=True),
        x=lambda x: blocks_within_channels(x, lead),
        w=band,
        y=lambda y: blocks_within_channels(y, 0),
        x_bias=per_pixel,
        y_bias=per_pixel,
        repeats_weights=True,
    )
