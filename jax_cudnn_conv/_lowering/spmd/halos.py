"""Gives each device a range of a sharded axis, with the rows that its neighbours hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..rewrites.restatement import pad_axes

Range = tuple[int, int]


@dataclass(frozen=True)
class Line:
    """The devices along some axes of a mesh, which hold an array's shards in their order."""

    mesh: Mapping[str, int]
    names: tuple[str, ...]

    def __len__(self) -> int:
        return prod(self.mesh[name] for name in self.names)

    def shift(self, array: Array, places: int) -> Array:
        """Each device's array goes this many places on. One that is sent nothing gets zeros."""
        # ppermute numbers the devices in the mesh's order, whatever the order of the names.
        ordered = [name for name in self.mesh if name in self.names]
        numbers = np.arange(len(self)).reshape([self.mesh[name] for name in ordered])
        line = numbers.transpose([ordered.index(name) for name in self.names]).ravel().tolist()
        pairs = [
            (line[i], line[i + places]) for i in range(len(line)) if 0 <= i + places < len(line)
        ]
        return lax.ppermute(array, tuple(ordered), pairs)

    def slice(self, array: Array, axis: int, starts: Sequence[int], length: int) -> Array:
        """`starts` has an entry for each device."""
        if len(set(starts)) == 1:
            return lax.slice_in_dim(array, starts[0], starts[0] + length, axis=axis)
        own = jnp.asarray(starts, jnp.int32)[lax.axis_index(self.names)]
        return lax.dynamic_slice_in_dim(array, own, length, axis)

    def clear_padding(self, shard: Array, axis: int, size: int) -> Array:
        """XLA pads an axis that the devices do not divide, with anything at all."""
        rows = shard.shape[axis]
        if rows * len(self) == size:
            return shard
        row = lax.broadcasted_iota(jnp.int32, shard.shape, axis) + lax.axis_index(self.names) * rows
        return jnp.where(row < size, shard, jnp.zeros((), shard.dtype))


def with_halos(
    line: Line, shard: Array, axis: int, starts: Sequence[int], length: int, needed: Sequence[Range]
) -> Array:
    """For device i, `length` rows of the whole axis from `starts[i]`, with zeros beyond its ends.

    Rows outside `needed[i]` may be zeros too. The shard's own padding must be zeros.
    """
    rows = shard.shape[axis]
    wanted = [(i * rows, low, high) for i, (low, high) in enumerate(needed) if low < high]
    before = max([0, *(own - low for own, low, _ in wanted)])
    after = max([0, *(high - own - rows for own, _, high in wanted)])

    pieces = [shard]
    for places, left in enumerate(range(before, 0, -rows), 1):
        last_rows = lax.slice_in_dim(shard, max(rows - left, 0), rows, axis=axis)
        pieces.insert(0, line.shift(last_rows, places))
    for places, left in enumerate(range(after, 0, -rows), 1):
        pieces.append(line.shift(lax.slice_in_dim(shard, 0, min(left, rows), axis=axis), -places))

    offsets = [start - i * rows + before for i, start in enumerate(starts)]
    low, high = -min(offsets), max(offsets) + length - (before + rows + after)
    padded = pad_axes(lax.concatenate(pieces, axis), axis, [(max(low, 0), max(high, 0))])
    return line.slice(padded, axis, [offset + max(low, 0) for offset in offsets], length)
