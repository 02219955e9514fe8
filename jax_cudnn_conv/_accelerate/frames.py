"""Guesses which axes of the values around the convolutions are batch, space and channels.

A frame says how a value lies in memory. A wrong guess costs a transpose, never a result.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Var
from jax.extend.core.primitives import conv_general_dilated_p

from .._api.general import is_weight_gradient
from .._model.geometry import Shape
from . import views
from .dataflow import Dataflow
from .equations import Dense, has_static_shape, is_elementwise, is_view, shape_of
from .views import Part, View

# Their first operand's axes are their result's, though not as long.
_KEEP_AXES = (
    "concatenate",
    "pad",
    "slice",
    "rev",
    "gather",
    "reduce_window_max",
    "reduce_window_sum",
)


class Frame(NamedTuple):
    shape: Shape  # (batch, *spatial, channels)
    view: View

    @classmethod
    def of_axes(cls, sizes: Shape, order: Shape, view: View | None = None) -> "Frame":
        """`order` lists the array's axes as batch, spatial ones and channels. The frame is that of
        the array, or of this `view` of it."""
        view = views.reordered(view or views.whole(sizes), order)
        return cls(tuple(sizes[axis] for axis in order), view)

    def is_spatial(self, part: Part) -> bool:
        return 0 < part.axis < len(self.shape) - 1

    def arrange(self, array: Array) -> Array:
        return views.arrange(array, self.view, self.shape)

    def channel_axis(self) -> int | None:
        """The array's axis that has all the channels and nothing else."""
        channels = views.whole(self.shape)[-1]
        return self.view.index(channels) if channels and channels in self.view else None

    def with_channels(self, count: int) -> "Frame":
        """Without a `channel_axis`, the count must stay."""
        shape, axis = (*self.shape[:-1], count), self.channel_axis()
        channels = views.whole(shape)[-1]
        return Frame(shape, tuple(channels if i == axis else p for i, p in enumerate(self.view)))

    def resized(self, sizes: Shape) -> "Frame | None":
        """Of an array with the same axes."""
        shape, view = list(self.shape), list(self.view)
        for i, (parts, size) in enumerate(zip(self.view, sizes)):
            if prod(part.size for part in parts) == size:
                continue
            if len(parts) != 1 or parts[0].size != shape[parts[0].axis]:
                return None
            shape[parts[0].axis], view[i] = size, (Part(parts[0].axis, 1, size),) * (size > 1)
        return Frame(tuple(shape), tuple(view))


Frames = dict[Var, Frame]


def frames_of(flow: Dataflow) -> Frames:
    """From the convolutions onward and then backward, in the order in which values are made."""
    frames: Frames = {}
    for eqn in flow.eqns:
        for atom, frame in _of_convolution(eqn):
            frames.setdefault(atom, frame)
    for eqn in flow.eqns if frames else ():
        for operand in _carrying(eqn):
            if operand in frames and (onward := _onward(frames[operand], eqn)):
                frames.setdefault(eqn.outvars[0], onward)
    for eqn in reversed(flow.eqns) if frames else ():
        for operand in _carrying(eqn):
            result = frames.get(eqn.outvars[0])
            if result and (backward := _backward(result, eqn, operand)):
                frames.setdefault(operand, backward)
    return dict(sorted(frames.items(), key=lambda item: flow.maker.get(item[0], -1)))


def _has_elements(atom: Any) -> bool:
    return isinstance(atom, Var) and has_static_shape(atom) and 0 not in shape_of(atom)


def _of_convolution(eqn: JaxprEqn) -> Iterator[tuple[Any, Frame]]:
    if eqn.primitive is not conv_general_dilated_p:
        return
    (lhs, rhs), (result,) = eqn.invars, eqn.outvars
    if not all(map(_has_elements, (lhs, rhs, result))) or len(shape_of(lhs)) < 3:
        return
    if not is_weight_gradient(lhs.aval, rhs.aval, eqn.params):
        lhs_spec, _, out_spec = eqn.params["dimension_numbers"]
        for atom, spec in ((lhs, lhs_spec), (result, out_spec)):
            yield atom, Frame.of_axes(shape_of(atom), (spec[0], *spec[2:], spec[1]))


def _carrying(eqn: JaxprEqn) -> list[Any]:
    """The operands that are laid out as the result is."""
    if is_elementwise(eqn):
        shape = shape_of(eqn.outvars[0])
        atoms = [atom for atom in eqn.invars if shape_of(atom) == shape]
    elif is_view(eqn):
        atoms = eqn.invars[:1]
    elif eqn.primitive.name in _KEEP_AXES:
        rank = len(shape_of(eqn.outvars[0]))
        atoms = [atom for atom in eqn.invars[:1] if len(shape_of(atom)) == rank]
    elif dense := Dense.of(eqn):
        atoms = [dense.data]
    else:
        return []
    return list(filter(_has_elements, atoms)) if _has_elements(eqn.outvars[0]) else []


def _onward(frame: Frame, eqn: JaxprEqn) -> Frame | None:
    if dense := Dense.of(eqn):
        frame = frame._replace(view=tuple(frame.view[axis] for axis in dense.order))
    if not is_view(eqn):
        return frame.resized(shape_of(eqn.outvars[0]))
    view = views.forward(frame.view, eqn)
    return None if view is None else frame._replace(view=view)


def _backward(frame: Frame, eqn: JaxprEqn, operand: Var) -> Frame | None:
    if dense := Dense.of(eqn):
        frame = frame._replace(view=tuple(frame.view[axis] for axis in np.argsort(dense.order)))
    if not is_view(eqn):
        return frame.resized(shape_of(operand))
    view = views.backward(frame.view, eqn)
    return None if view is None else frame._replace(view=view)
