"""Moves blocks of neighbouring pixels into the channels, with banded weights to match.

Along the last spatial axis this is a free reshape of x and y. The band's zeros let a NaN reach a
block further within its sample than it otherwise would.
"""

from collections.abc import Sequence
from math import prod

import jax.numpy as jnp
from jax import Array, lax

from .._geometry import Axis, Geometry, ceil_div
from .restatement import Restatement, pad_axes


def blocked(g: Geometry, x_blocks: Sequence[int], fold: int = 1) -> Restatement:
    """Takes x in blocks of `x_blocks`, and y in blocks of `fold` along its last axis.

    An axis is either left alone (block 1) or loses its stride (block = stride * y's block).
    """
    y_blocks = [1] * (g.rank - 1) + [fold]
    axes = tuple(map(_blocked_axis, g.axes, x_blocks, y_blocks))
    per_block = prod(x_blocks)

    def band(w: Array) -> Array:
        # Output o of a block sees the window moved o strides along.
        bands = []
        for output in range(fold):
            config = [(0, 0, 0)] * w.ndim
            for i, (old, new, block) in enumerate(zip(g.axes, axes, x_blocks)):
                if block > 1:
                    low = (
                        new.pad_low * block - old.pad_low + (i == g.rank - 1) * output * old.stride
                    )
                    config[1 + i] = (low, new.window * block - low - old.reach, old.dilation - 1)
            bands.append(lax.pad(w, jnp.zeros((), w.dtype), config))
        stacked = jnp.concatenate(bands, -1)
        moved = _into_channels(stacked.reshape(*stacked.shape[:-2], -1), 1, x_blocks)
        return moved.reshape(*moved.shape[:-1], per_block * g.channels, fold * g.features)

    return Restatement(
        g.but(axes=axes, channels=per_block * g.channels, features=fold * g.features),
        x=lambda x: _into_channels(x, 2, x_blocks),
        w=band,
        y=lambda y: _into_channels(y, 2, y_blocks),
        x_bias=lambda bias: jnp.tile(bias, per_block),
        y_bias=lambda bias: jnp.tile(bias, fold),
    )


def _blocked_axis(axis: Axis, x_block: int, y_block: int) -> Axis:
    if x_block == 1:
        return axis
    pad_low = ceil_div(axis.pad_low, x_block)
    last = ((y_block - 1) * axis.stride + axis.reach - 1 - axis.pad_low) // x_block
    return Axis(
        ceil_div(axis.x, x_block), ceil_div(axis.y, y_block), last + pad_low + 1, pad_low=pad_low
    )


def _into_channels(array: Array, first_axis: int, blocks: Sequence[int]) -> Array:
    lead, sizes = array.shape[:first_axis], array.shape[first_axis:-1]
    padded = pad_axes(array, first_axis, [(0, -size % block) for size, block in zip(sizes, blocks)])
    counts = [ceil_div(size, block) for size, block in zip(sizes, blocks)]
    split = padded.reshape(*lead, *(n for pair in zip(counts, blocks) for n in pair), -1)
    inner = range(first_axis + 1, first_axis + 2 * len(blocks), 2)
    moved = jnp.moveaxis(split, inner, range(-1 - len(blocks), -1))
    return moved.reshape(*lead, *counts, -1)
