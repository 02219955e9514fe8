"""Reads a gather as repeats, and a scatter into zeros or a concatenation with them as a pad."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from .._model.geometry import ZEROS
from .constants import INDEX_OPERATIONS, in_numpy
from .dataflow import REACH, Dataflow
from .equations import dtype_of, has_static_shape, shape_of


class Pad(NamedTuple):
    source: Any
    axes: Sequence[tuple[int, int, int, str]]  # Low, high, interior and the mode.
    positions: Sequence[int]


def _evaluated(flow: Dataflow, atom: Any) -> Any:
    """Its value, if a few equations make it from literals and NumPy arrays alone."""
    values = ChainMap({}, flow.host_arrays)
    positions: set[int] = set()
    waiting = [atom]
    while waiting:
        value = waiting.pop()
        if isinstance(value, Literal) or value in values or flow.maker.get(value) in positions:
            continue
        eqn = flow.made_by(value)
        known = eqn and eqn.primitive.name in INDEX_OPERATIONS and has_static_shape(value)
        if not (eqn and known and len(positions) < 2 * REACH):
            return None
        positions.add(flow.maker[value])
        waiting += eqn.invars

    def read(one: Any) -> Any:
        return np.asarray(one.val if isinstance(one, Literal) else values[one], dtype_of(one))

    for eqn in (flow.eqns[position] for position in sorted(positions)):
        values[eqn.outvars[0]] = in_numpy(INDEX_OPERATIONS, eqn, list(map(read, eqn.invars)))
    return read(atom)


def _index_lists(flow: Dataflow, atom: Any, count: int) -> list[Any] | None:
    """One for each of `count` axes, if the indices are every combination of those."""
    indices = _evaluated(flow, atom)
    if indices is None or indices.shape[count:] != (count,) or indices.size == 0:
        return None
    lists = [
        np.moveaxis(indices[..., i], i, 0).reshape(indices.shape[i], -1)[:, 0] for i in range(count)
    ]
    return (
        lists if np.array_equal(indices, np.stack(np.meshgrid(*lists, indexing="ij"), -1)) else None
    )


def _others(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


def repeats_of(flow: Dataflow, eqn: JaxprEqn) -> dict[int, int] | None:
    """For a gather that repeats each element along some axes, how often on each."""
    if eqn.primitive.name != "gather" or not has_static_shape(eqn.invars[0]):
        return None
    numbers, small, large = (
        eqn.params["dimension_numbers"],
        *map(shape_of, (eqn.invars[0], *eqn.outvars)),
    )
    axes = tuple(numbers.start_index_map)
    in_place = (
        axes == tuple(numbers.collapsed_slice_dims) == _others(len(large), numbers.offset_dims)
    )
    if not in_place or len(small) != len(large) or numbers.operand_batching_dims:
        return None
    factors = {axis: large[axis] // small[axis] for axis in axes}
    if large != tuple(n * factors.get(axis, 1) for axis, n in enumerate(small)):
        return None
    lists = _index_lists(flow, eqn.invars[1], len(axes))
    expected = [np.arange(large[axis]) // factors[axis] for axis in axes]
    return factors if lists and all(map(np.array_equal, lists, expected)) else None


def as_zero_pad(flow: Dataflow, eqn: JaxprEqn) -> Pad | None:
    if not (found := _zeros_around(flow, eqn)):
        return None
    axes = [(low, high, interior, ZEROS) for low, high, interior in found[1]]
    return Pad(found[0], axes, [flow.maker[eqn.outvars[0]]])


def _zeros_around(flow: Dataflow, eqn: JaxprEqn) -> tuple[Any, Sequence[Any]] | None:
    if eqn.primitive.name == "pad":
        zero = flow.constant(eqn.invars[1]) == 0
        return (eqn.invars[0], eqn.params["padding_config"]) if zero else None
    if eqn.primitive.name == "concatenate":
        return _between_zeros(flow, eqn)
    if eqn.primitive.name != "scatter" or flow.constant(eqn.invars[0]) != 0:
        return None
    numbers, (zeros, indices, values) = eqn.params["dimension_numbers"], eqn.invars
    small, large, axes = shape_of(values), shape_of(zeros), tuple(numbers.inserted_window_dims)
    in_place = axes == _others(len(small), numbers.update_window_dims)
    if not in_place or axes != tuple(numbers.scatter_dims_to_operand_dims):
        return None
    if len(small) != len(large) or any(small[i] != large[i] for i in _others(len(small), axes)):
        return None
    lists = _index_lists(flow, indices, len(axes))
    config = [(0, 0, 0)] * len(small)
    for axis, at in zip(axes, lists or ()):
        steps = set(np.diff(at).tolist()) or {1}
        if len(steps) > 1 or min(steps) < 1 or at[0] < 0 or at[-1] >= large[axis]:
            return None
        config[axis] = (int(at[0]), large[axis] - 1 - int(at[-1]), min(steps) - 1)
    return (values, config) if lists else None


def _between_zeros(flow: Dataflow, eqn: JaxprEqn) -> tuple[Any, Sequence[Any]] | None:
    others = [i for i, atom in enumerate(eqn.invars) if flow.constant(atom) != 0]
    if len(others) != 1 or not has_static_shape(eqn.outvars[0]):
        return None
    (at,), axis = others, eqn.params["dimension"]
    sizes = [shape_of(atom)[axis] for atom in eqn.invars]
    config = [(0, 0, 0)] * len(shape_of(eqn.outvars[0]))
    config[axis] = (sum(sizes[:at]), sum(sizes[at + 1 :]), 0)
    return eqn.invars[at], config
