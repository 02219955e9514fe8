"""Reads slices, flips and concatenations as a reflect, circular or edge pad, from where each
element comes from."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from .._model.geometry import COPYING_MODES, ZEROS
from . import views
from .dataflow import REACH, Dataflow
from .equations import has_static_shape, is_broadcast, is_view, shape_of
from .indexing import Pad

_RESHAPING = ("broadcast_in_dim", "reshape", "squeeze")
_COPYING = ("slice", "rev", "concatenate", "tile", *_RESHAPING)
_MAX_EQUATIONS = 2 * REACH  # `jnp.pad` takes seven for each axis of an edge pad.

Origins = list[np.ndarray]  # For each axis of a value, the source's index at each position.


def as_copying_pad(flow: Dataflow, eqn: JaxprEqn) -> Pad | None:
    """The longest that ends in this equation, and has no other value that is read."""
    if eqn.primitive.name != "concatenate":
        return None
    waiting, taken, found = {eqn.outvars[0]}, list[int](), None
    while len(taken) < _MAX_EQUATIONS:
        latest = max(waiting, key=lambda var: flow.maker.get(var, -1))
        maker = flow.free_maker(latest)
        if not maker or maker.primitive.name not in _COPYING:
            break
        if not all(isinstance(atom, Var) and has_static_shape(atom) for atom in maker.invars):
            break
        if taken and not flow.readers[latest] <= set(taken):
            break
        taken.append(flow.maker[latest])
        waiting = waiting - {latest} | {atom for atom in maker.invars if isinstance(atom, Var)}
        taken += _unused_slices(flow, waiting, taken)
        if len(waiting) == 1:
            (source,) = waiting
            axes = _widths(shape_of(source), _origins(flow, source, sorted(taken), eqn.outvars[0]))
            found = Pad(source, axes, tuple(taken)) if axes else found
    return found


def _unused_slices(flow: Dataflow, values: set[Var], taken: Sequence[int]) -> set[int]:
    """`jnp.pad` leaves some."""
    return {
        position
        for value in values
        for position in flow.readers[value] - set(taken)
        if position < flow.anchor
        and flow.is_free(position)
        and flow.eqns[position].primitive.name == "slice"
        and not flow.readers[flow.eqns[position].outvars[0]]
    }


def _origins(flow: Dataflow, source: Var, positions: Sequence[int], result: Var) -> Origins | None:
    known: dict[Any, Origins | None] = {source: list(map(np.arange, shape_of(source)))}
    for eqn in (flow.eqns[position] for position in positions):
        known[eqn.outvars[0]] = _moved(flow, eqn, known)
    return known[result]


def _moved(flow: Dataflow, eqn: JaxprEqn, known: dict[Any, Origins | None]) -> Origins | None:
    name, params = eqn.primitive.name, eqn.params
    if name == "concatenate":
        parts = [known.get(atom) for atom in eqn.invars if prod(shape_of(atom))]
        return _joined(parts, params["dimension"])
    if name in _RESHAPING:
        origins = known.get(_before_broadcast(flow, eqn))
        return origins and list(map(np.broadcast_to, origins, shape_of(eqn.outvars[0])))
    if not (origins := known.get(eqn.invars[0])):
        return None
    if name == "tile":
        return list(map(np.tile, origins, params["reps"]))
    if name == "rev":
        return [at[::-1] if i in params["dimensions"] else at for i, at in enumerate(origins)]
    steps = params["strides"] or [1] * len(origins)
    cuts = map(slice, params["start_indices"], params["limit_indices"], steps)
    return [at[cut] for at, cut in zip(origins, cuts)]


def _joined(parts: Sequence[Origins | None], axis: int) -> Origins | None:
    known = [part for part in parts if part]
    if not known or len(known) < len(parts):
        return None
    lists = list(zip(*known))
    if any(
        not np.array_equal(at, same[0]) for same in lists[:axis] + lists[axis + 1 :] for at in same
    ):
        return None
    return [np.concatenate(own) if i == axis else own[0] for i, own in enumerate(lists)]


def _before_broadcast(flow: Dataflow, eqn: JaxprEqn) -> Any:
    """The array of the same rank whose axes of one element this stretches, as `repeat` does."""
    shape = shape_of(eqn.outvars[0])
    view: views.View | None = views.whole(shape)
    for one in (eqn, flow.made_by(eqn.invars[0])):
        if not (one and view and (is_view(one) or is_broadcast(one))):
            break
        if not prod(shape_of(one.outvars[0])):
            break
        view, smaller = views.backward(view, one), shape_of(one.invars[0])
        if len(smaller) == len(shape) and view == views.of_operand(views.whole(shape), smaller):
            stretched = all(n in (1, m) for n, m in zip(smaller, shape))
            return one.invars[0] if stretched and isinstance(one.invars[0], Var) else None
    return None


def _widths(
    shape: Sequence[int], origins: Origins | None
) -> list[tuple[int, int, int, str]] | None:
    found = list(filter(None, map(_as_padding, shape, origins or ())))
    return found if len(found) == len(shape) else None


def _as_padding(size: int, at: np.ndarray) -> tuple[int, int, int, str] | None:
    whole, added = np.arange(size), len(at) - size
    if added <= 0 or not size:
        return (0, 0, 0, ZEROS) if np.array_equal(at, whole) else None
    starts = np.flatnonzero((at[: added + 1] == 0) & (at[size - 1 :] == size - 1))[:REACH]
    for low in starts.tolist():
        for mode in COPYING_MODES:
            if np.array_equal(at, np.pad(whole, (low, added - low), mode)):  # type: ignore[call-overload]
                return low, added - low, 0, mode
    return None
