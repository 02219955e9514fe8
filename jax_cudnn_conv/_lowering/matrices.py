"""How a pass with no convolution sees its buffers."""

from dataclasses import replace
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._model.geometry import Shape
from .._model.steps import Steps
from .custom_call import describe_steps
from .rewrites.restatement import Map, map_back
from .slicing import share


class Matrices:
    """Slices of (matrices, rows, features), with a row of each small operand for a matrix."""

    def __init__(self, shape: Shape, by_sample: bool, devices: int) -> None:
        self._copies, batch, *spatial, self.features = shape
        self._of_copies, self._of_batch = share(self._copies, batch, devices)
        self._runs = batch if by_sample else self._of_batch  # Of one copy's batch.
        self._keeps_order = 1 in (self._copies, self._of_batch)
        self.slices = self._of_copies * self._of_batch
        self.count = self._copies // self._of_copies * self._runs // self._of_batch
        self.rows = batch // self._runs * prod(spatial)

    def shape(self, full: bool) -> Shape:
        return (self.count, *[self.rows] * full, self.features)

    def cut(self, array: Array) -> Array:
        return self._slices(array, self.shape(True))

    def spread(self, operand: Array) -> Array:
        if operand.size == self._copies * self._runs * self.features:
            return self._slices(operand, self.shape(False))
        rows = operand.reshape(self._copies, -1, self.features)
        whole = jnp.broadcast_to(rows, (self._copies, self._runs, self.features))
        return self._slices(whole, self.shape(False))

    def _slices(self, array: Array, shape: Shape) -> Array:
        if self._keeps_order:
            return array.reshape(self.slices, *shape)
        parts = array.reshape(self._copies, self._of_batch, -1, self.features).swapaxes(0, 1)
        return parts.reshape(self.slices, *shape)

    def join(self, cut: Map, shape: Shape, result: Array) -> Array:
        if self._keeps_order and result.size == prod(shape):
            return result.reshape(shape)
        return map_back(cut, shape, result)


def describe_by_matrix(steps: Steps) -> list[dict[str, Any]]:
    """The call takes a matrix for a sample."""
    by_matrix = (replace(s, extent="sample") if s.extent == "channel" else s for s in steps)
    return describe_steps(tuple(by_matrix))
