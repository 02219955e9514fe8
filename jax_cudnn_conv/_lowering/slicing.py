"""Cuts a problem into the slices of a custom call, which XLA can hand to different devices.

Within a slice, copies become groups: that is how `vmap` stays one call. Many copies of a wgrad stay
as they are.
"""

from dataclasses import dataclass
from functools import partial
from math import gcd

import jax.numpy as jnp
from jax import Array

from .._model.geometry import Geometry, Role, Shape
from .._model.problem import Problem
from .rewrites import map_back
from .route import route

# Some cuDNN engines are silently wrong on larger tensors.
MAX_BYTES = 2**31 - 1
_MAX_PIECES = 64


def share(copies: int, batch: int, devices: int) -> tuple[int, int]:
    """Into how many parts to cut the copies and the batch. Only one of them can be sharded."""
    of_copies, of_batch = gcd(copies, devices), gcd(batch, devices)
    return (of_copies, 1) if of_copies > of_batch else (1, of_batch)


@dataclass(frozen=True)
class Slicing:
    problem: Problem
    of_copies: int
    of_batch: int

    @property
    def stacks(self) -> bool:
        return not route(self.problem).copies_apart

    @property
    def geometry(self) -> Geometry:
        """Of one slice."""
        g = self.problem.geometry
        own = g.but(copies=g.copies // self.of_copies, batch=g.batch // self.of_batch)
        return own.copies_as_groups() if self.stacks else own

    @property
    def fits(self) -> bool:
        problem, g = self.problem, self.geometry
        largest = max(g.size("x"), g.size("w"), g.size("y")) * problem.dtype.itemsize
        full = [s.dtype for s in problem.epilogue if s.dtype is not None and s.extent == "full"]
        widest = max(dtype.itemsize for dtype in (problem.result_dtype, *full))
        return max(largest, g.size(problem.result) * widest) <= MAX_BYTES

    def needs_wide_parts(self, devices: int) -> bool:
        """Whether a wgrad's slices should leave float32 partial sums. cuDNN is slower at those, so
        there each device rounds its share, as it does in lax."""
        problem, g = self.problem, self.problem.geometry
        rounded = 1 if route(problem).ours else share(g.copies, g.batch, devices)[1]
        return self.of_batch > rounded and problem.with_wide_dw() != problem

    @property
    def _keeps_order(self) -> bool:
        """Whether x and y are cut by a reshape. Tracing the general maps takes far longer."""
        return self.problem.geometry.copies == 1

    def slice_shape(self, role: Role) -> Shape:
        copies, *sizes = self.geometry.shape(role)
        if role != "w":
            return (copies * sizes[0], *sizes[1:])
        if route(self.problem).ours:
            return (*[copies] * (copies > 1), *sizes)
        return (sizes[-1], *sizes[:-1])

    def join(self, role: Role, slices: Array) -> Array:
        shape = self.problem.geometry.shape(role)
        if self._keeps_order and role != "w":
            return slices.reshape(shape)
        if self._keeps_order and self.of_batch == 1:
            return slices if route(self.problem).ours else jnp.moveaxis(slices, 1, -1)
        return map_back(partial(self.cut, role), shape, slices)

    def cut(self, role: Role, array: Array) -> Array:
        if not self.stacks:
            return self._cut_apart(role, array)
        if role == "w":
            weights = self.repeat(array)
            return weights if route(self.problem).ours else jnp.moveaxis(weights, -1, 1)
        if self._keeps_order:
            return array.reshape(self.of_batch, -1, *array.shape[2:])
        _, batch, *rest = array.shape
        parts = array.reshape(self.of_copies, -1, self.of_batch, batch // self.of_batch, *rest)
        return _merge(jnp.moveaxis(parts, 1, -2))

    def _cut_apart(self, role: Role, array: Array) -> Array:
        slices, copies = self.of_copies * self.of_batch, self.geometry.copies
        if role == "w":
            parts = array.reshape(self.of_copies, 1, copies, *array.shape[1:])
            parts = jnp.broadcast_to(parts, (self.of_copies, self.of_batch, *parts.shape[2:]))
            return parts.reshape(slices, *[copies] * (copies > 1), *array.shape[1:])
        parts = array.reshape(self.of_copies, copies, self.of_batch, -1, *array.shape[2:])
        return parts.swapaxes(1, 2).reshape(slices, -1, *array.shape[2:])

    def repeat(self, array: Array) -> Array:
        """For weights and biases, which every part of the batch needs."""
        if self._keeps_order and self.of_batch == 1:
            return array
        parts = jnp.moveaxis(array.reshape(self.of_copies, -1, *array.shape[1:]), 1, -2)
        return _merge(
            jnp.broadcast_to(parts[:, None], (len(parts), self.of_batch, *parts.shape[1:]))
        )


def _merge(array: Array) -> Array:
    """Joins the first two axes, and the last two."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:-2], -1)


def slice_up(problem: Problem, devices: int) -> Slicing | None:
    """The fewest equal slices that serve the devices and fit cuDNN, if there are any."""
    g = problem.geometry
    of_copies, of_batch = share(g.copies, g.batch, devices)
    for pieces in range(1, _MAX_PIECES + 1):
        for cuts in ((of_copies * pieces, of_batch), (of_copies, of_batch * pieces)):
            slicing = Slicing(problem, *cuts)
            if g.copies % cuts[0] == 0 and g.batch % cuts[1] == 0 and slicing.fits:
                return slicing
    return None
