"""Moves blocks of neighbouring pixels into the channels, with banded weights to match.

Along the last spatial axis this is a free reshape of x and y. The band's zeros let a NaN reach a
block further within its sample than it otherwise would.
"""

from collections.abc import Sequence
from math import prod

import jax.numpy as jnp
from jax import Array, lax

from ..._model.geometry import Axis, Geometry, ceil_div
from .restatement import Restatement, pad_axes


def blocked(
    g: Geometry, x_blocks: Sequence[int], fold: int = 1, *, repacked_to: int | None = None
) -> Restatement:
    """Takes x in blocks of `x_blocks`, and y in blocks of `fold` along its last axis.

    A block of x must divide the step between blocks of y. Where x is copied anyway, `repacked_to`
    pads a block to that many channels and lines the blocks up with the windows, to shorten those.
    """
    y_blocks = [1] * (g.rank - 1) + [fold]
    leads = [axis.pad_low % block if repacked_to else 0 for axis, block in zip(g.axes, x_blocks)]
    shifted = [with_lead(axis, lead) for axis, lead in zip(g.axes, leads)]
    axes = tuple(map(blocked_axis, shifted, x_blocks, y_blocks))
    per_block = prod(x_blocks)
    channels = repacked_to or per_block * g.channels

    def fill_block(array: Array, axis: int = -1) -> Array:
        return pad_axes(array, axis % array.ndim, [(0, channels - per_block * g.channels)])

    def band(w: Array) -> Array:
        for i, (old, new, block) in enumerate(zip(shifted, axes, x_blocks)):
            if old != new or block > 1:
                # The outputs of a block join the features, as their major part.
                bands = toeplitz(jnp.moveaxis(w, 1 + i, -1), old, new, block, y_blocks[i])
                w = lax.collapse(jnp.moveaxis(bands, -1, 1 + i).swapaxes(-1, -2), w.ndim - 1)
        moved = _into_channels(lax.collapse(w, w.ndim - 2), 1, x_blocks)
        return fill_block(moved.reshape(*moved.shape[:-1], -1, fold * g.features), -2)

    def x(array: Array) -> Array:
        led = pad_axes(array, 2, [(lead, 0) for lead in leads])
        return fill_block(_into_channels(led, 2, x_blocks))

    return Restatement(
        g.but(axes=axes, channels=channels, features=fold * g.features),
        x=x,
        w=band,
        y=lambda y: _into_channels(y, 2, y_blocks),
        x_bias=lambda bias: fill_block(jnp.tile(bias, per_block)),
        y_bias=lambda bias: jnp.tile(bias, fold),
        repeats_weights=fold > 1,
    )


def with_lead(axis: Axis, lead: int) -> Axis:
    """The axis once `lead` of its padding has been written out."""
    return axis._replace(x=axis.x + lead, pad_low=axis.pad_low - lead)


def blocked_axis(axis: Axis, x_block: int, y_block: int) -> Axis:
    if x_block == y_block == 1:
        return axis
    x, y = ceil_div(axis.x, x_block), ceil_div(axis.y, y_block)
    pad_low = ceil_div(axis.pad_low, x_block)
    last = ((y_block - 1) * axis.stride + axis.reach - 1 - axis.pad_low) // x_block
    return Axis(x, y, last + pad_low + 1, y_block * axis.stride // x_block, pad_low=pad_low)


def toeplitz(w: Array, old: Axis, new: Axis, x_block: int, y_block: int) -> Array:
    """Makes w's last axis (output of a block, input pixel under the new window).

    Repeating a row and reading it back in shorter rows shifts each by a stride. Unlike a gather,
    that has a transpose without atomics.
    """
    length, overhang = new.window * x_block, (y_block - 1) * old.stride
    low = new.pad_low * x_block - old.pad_low + overhang
    pitch = length + overhang
    config = [(0, 0, 0)] * (w.ndim - 1)
    config.append((low, pitch + old.stride - low - old.reach, old.dilation - 1))
    repeated = jnp.tile(lax.pad(w, jnp.zeros((), w.dtype), config), y_block)
    rows = lax.slice_in_dim(repeated, overhang, overhang + y_block * pitch, axis=-1)
    return lax.slice_in_dim(rows.reshape(*w.shape[:-1], y_block, pitch), 0, length, axis=-1)


def _into_channels(array: Array, first_axis: int, blocks: Sequence[int]) -> Array:
    lead, sizes = array.shape[:first_axis], array.shape[first_axis:-1]
    padded = pad_axes(array, first_axis, [(0, -size % block) for size, block in zip(sizes, blocks)])
    counts = [ceil_div(size, block) for size, block in zip(sizes, blocks)]
    split = padded.reshape(*lead, *(n for pair in zip(counts, blocks) for n in pair), -1)
    inner = range(first_axis + 1, first_axis + 2 * len(blocks), 2)
    moved = jnp.moveaxis(split, inner, range(-1 - len(blocks), -1))
    return moved.reshape(*lead, *counts, -1)
