"""Follows the axes of a convolution's array through reshapes, transposes and broadcasts."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from math import prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from .._model.geometry import Shape
from .equations import shape_of


class Part(NamedTuple):
    """A digit of the index along one of the convolution's axes."""

    axis: int
    step: int
    size: int


# For each axis of some array, the parts that it is made of, major first. None is 1 long.
View = tuple[tuple[Part, ...], ...]


def whole(shape: Shape) -> View:
    return tuple((Part(axis, 1, size),) * (size > 1) for axis, size in enumerate(shape))


def covered(view: View, axis: int) -> int:
    """At how many indices of the convolution's `axis` the array can differ."""
    return prod(part.size for part in chain(*view) if part.axis == axis)


def stored_order(view: View, spec: Shape) -> list[int]:
    """The convolution's axes as they lie in the array, numbered as in channel-last order."""
    channel_last = (spec[0], *spec[2:], spec[1])
    return [channel_last.index(axis) for axis, _ in groupby(part.axis for part in chain(*view))]


def reordered(view: View, order: Shape) -> View:
    """With the convolution's axes numbered by their places in `order`."""
    return tuple(tuple(p._replace(axis=order.index(p.axis)) for p in parts) for parts in view)


def of_operand(view: View | None, shape: Shape) -> View | None:
    """Of an equation's operand, from that of its result, if it broadcasts to that."""
    if prod(shape) == 1:
        return ((),) * len(shape)
    if view is None or len(view) != len(shape):
        return None
    own = tuple(parts * (size > 1) for parts, size in zip(view, shape))
    return own if tuple(prod(part.size for part in parts) for parts in own) == shape else None


def forward(view: View, eqn: JaxprEqn) -> View | None:
    """Of a view equation's result. None if a reshape cuts across the parts."""
    return _reshaped([view[axis] for axis in _order(eqn)], shape_of(eqn.outvars[0]))


def backward(view: View, eqn: JaxprEqn) -> View | None:
    """Of the operand of a view equation or of a broadcast."""
    shape = shape_of(eqn.invars[0])
    if eqn.primitive.name == "broadcast_in_dim":
        return of_operand(tuple(view[axis] for axis in eqn.params["broadcast_dimensions"]), shape)
    if eqn.primitive.name == "tile":
        return before_tiling(view, dict(enumerate(eqn.params["reps"])))
    order = _order(eqn)
    permuted = _reshaped(view, tuple(shape[axis] for axis in order))
    return None if permuted is None else tuple(permuted[i] for i in np.argsort(order))


def before_repeats(view: View, repeats: Mapping[int, int]) -> View | None:
    """Of an array whose elements were each repeated along these axes."""
    return _without_copies(view, repeats, minor=True)


def before_tiling(view: View, repeats: Mapping[int, int]) -> View | None:
    """Of an array that was repeated whole along these axes."""
    return _without_copies(view, repeats, minor=False)


def _without_copies(view: View, repeats: Mapping[int, int], *, minor: bool) -> View | None:
    earlier = list(view)
    for axis, count in repeats.items():
        size = prod(part.size for part in view[axis]) // count
        split = _reshaped([view[axis]], (size, count) if minor else (count, size))
        if split is None:
            return None
        earlier[axis] = split[not minor]
    return tuple(earlier)


def _order(eqn: JaxprEqn) -> Sequence[int]:
    """Each view equation is this transpose and then a reshape."""
    order = None
    if eqn.primitive.name == "transpose":
        order = eqn.params["permutation"]
    elif eqn.primitive.name == "reshape":
        order = eqn.params["dimensions"]
    return order or range(len(shape_of(eqn.invars[0])))


def _reshaped(view: Iterable[tuple[Part, ...]], shape: Shape) -> View | None:
    waiting: list[Part] = []
    for part in reversed(list(chain(*view))):
        minor = waiting[-1] if waiting else None
        if minor and (part.axis, part.step) == (minor.axis, minor.step * minor.size):
            waiting[-1] = minor._replace(size=part.size * minor.size)
        else:
            waiting.append(part)
    axes = []
    for size in shape:
        parts = []
        while size > 1:
            part = waiting.pop()
            if size % part.size:
                if part.size % size:
                    return None
                waiting.append(part._replace(size=part.size // size))
                part = Part(part.axis, part.step * waiting[-1].size, size)
            parts.append(part)
            size //= part.size
        axes.append(tuple(parts))
    return tuple(axes)


def arrange(array: Array, view: View, shape: Shape) -> Array:
    """Gives `array` the convolution's axes, `shape`. One that it has no part of is left 1 long."""
    parts = list(chain(*view))
    order = sorted(range(len(parts)), key=lambda i: (parts[i].axis, -parts[i].step))
    sparse, dense, final = [], [], []
    for axis, size in enumerate(shape):
        own = [parts[i] for i in order if parts[i].axis == axis]
        rest = size if own else 1
        final.append(rest)
        for part in [*own, Part(axis, 1, 1)]:
            sparse += [1, part.size]
            dense += [rest // (part.step * part.size), part.size]
            rest = part.step
    ordered = _permuted(array, [part.size for part in parts], order)
    if dense != sparse:
        ordered = jnp.broadcast_to(jnp.reshape(ordered, sparse), dense)
    return jnp.reshape(ordered, final)


def restore(array: Array, view: View) -> Array:
    """Undoes `arrange`, for a view that has all the parts of an axis or none."""
    parts = list(chain(*view))
    order = sorted(range(len(parts)), key=lambda i: (parts[i].axis, -parts[i].step))
    ordered = _permuted(array, [parts[i].size for i in order], np.argsort(order).tolist())
    return ordered.reshape([prod(part.size for part in own) for own in view])


def _permuted(array: Array, sizes: Sequence[int], order: list[int]) -> Array:
    """In any shape."""
    return array if order == sorted(order) else jnp.reshape(array, sizes).transpose(order)
