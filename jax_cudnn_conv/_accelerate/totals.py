"""Reads a sum over all of space, which may be a pool of the whole image or go axis by axis."""

from math import isfinite

from jax.extend.core import JaxprEqn

from .._model.dtypes import sum_dtype
from .._model.geometry import Shape
from . import views
from .dataflow import REACH, Dataflow
from .equations import CAST, dtype_of, is_view, shape_of
from .frames import Frame
from .norm_passes import Sum

SUMS = ("reduce_sum", "reduce_window_sum")
_MAX_EQUATIONS = 2 * REACH  # Equinox's adaptive pool takes twelve for each axis.


def total_from(
    flow: Dataflow, position: int, frame: Frame, after_steps: bool
) -> tuple[Sum, list[int]] | None:
    """For a sum of a value in this frame. With its positions, of which the last has the total."""
    first = dtype_of(flow.eqns[position].invars[0])
    view: views.View | None = frame.view
    positions, factor = [position], 1.0
    while view is not None and len(positions) < _MAX_EQUATIONS:
        eqn = flow.eqns[positions[-1]]
        result = eqn.outvars[0]
        if (axes := _summed_axes(eqn)) is not None:
            left = tuple(parts * (i not in axes) for i, parts in enumerate(view))
            if not any(frame.is_spatial(part) for parts in left for part in parts):
                kind = shape_of(result), dtype_of(result)
                return Sum(view, axes, factor, *kind, after_steps), positions
            if not all(frame.is_spatial(part) for i in axes for part in view[i]):
                return None
            drops = eqn.primitive.name == "reduce_sum"
            view = tuple(parts for i, parts in enumerate(left) if not (drops and i in axes))
        elif is_view(eqn):
            view = views.forward(view, eqn)
        elif shape_of(result) != shape_of(eqn.invars[0]):
            return None
        elif eqn.primitive.name == "div" and (count := flow.constant(eqn.invars[1])):
            factor /= count
        elif eqn.primitive.name != CAST or sum_dtype(dtype_of(result)) != sum_dtype(first):
            return None
        if (reader := flow.only_reader(result)) is None or not isfinite(factor):
            return None
        positions.append(reader)
    return None


def _summed_axes(eqn: JaxprEqn) -> Shape | None:
    params = eqn.params
    if eqn.primitive.name == "reduce_sum":
        return tuple(params["axes"])
    if eqn.primitive.name != "reduce_window_sum":
        return None
    before, after, window = *map(shape_of, (*eqn.invars, *eqn.outvars)), params["window_dimensions"]
    dilations = {*params["base_dilation"], *params["window_dilation"]}
    whole = all((n, m) in ((size, 1), (1, size)) for size, n, m in zip(before, window, after))
    if not whole or dilations != {1} or any(map(any, params["padding"])):
        return None
    return tuple(axis for axis, n in enumerate(window) if n > 1)
