"""Where a mapped axis goes: into the batch while the weights are shared, or else into copies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from .._model.dtypes import sum_dtype, widen
from .._model.problem import Problem
from .._model.steps import operand_name
from .common import DOT


def _in_front(size: int, array: Array, axis: int | None) -> Array:
    if axis is None:
        return jnp.broadcast_to(array, (size, *array.shape))
    return jnp.moveaxis(array, axis, 0)


def into_copies(size: int, array: Array, axis: int | None) -> Array:
    array = _in_front(size, array, axis)
    return array.reshape(size * array.shape[1], *array.shape[2:])


def out_of_copies(size: int, copies: int, array: Array) -> Array:
    return array.reshape(size, copies, *array.shape[1:])


def as_copies(
    primitive: Primitive, size: int, operands: Sequence[Array], axes: Sequence[Any], **params: Any
) -> list[Array]:
    """The batching rule of a primitive whose parameters do not count the copies."""
    stacked = [into_copies(size, operand, axis) for operand, axis in zip(operands, axes)]
    copies = operands[0].shape[1 if axes[0] == 0 else 0]
    return [out_of_copies(size, copies, result) for result in primitive.bind(*stacked, **params)]


def _into_batch(
    problem: Problem, size: int, named: Mapping[str, Array], axes: Mapping[str, int | None]
) -> tuple[Problem, list[Array]]:
    """Arrays go by the derivatives' names. A mapped operand for each channel becomes one for each
    sample."""
    g, steps = problem.geometry, list(problem.epilogue)
    shared, spread = {"w", "w" + DOT}, set()
    for i, step in enumerate(steps):
        names = {operand_name(i), operand_name(i) + DOT}
        if step.extent == "channel" and all(axes.get(name) is None for name in names):
            shared |= names
        elif step.extent == "channel":
            spread |= names
            # Its gradient is then a sum over the samples, of parts that must not be rounded.
            steps[i] = replace(step, extent="sample", dtype=sum_dtype(problem.dtype))

    def fold(name: str, array: Array) -> Array:
        if name in shared:
            return array
        array = _in_front(size, array, axes[name]).swapaxes(0, 1)
        if name in spread:
            return jnp.repeat(widen(array), g.batch, 1)
        return array.reshape(g.copies, size * g.batch, *array.shape[3:])

    wider = problem.but(geometry=g.but(batch=size * g.batch), epilogue=tuple(steps))
    return wider, [fold(name, array) for name, array in named.items()]


def as_samples(
    primitive: Primitive,
    size: int,
    names: Sequence[str],
    operands: Sequence[Array],
    axes: Sequence[int | None],
    problem: Problem,
    /,
    **params: Any,
) -> list[Array]:
    """The batching rule of a layer whose weights are shared."""
    wider, folded = _into_batch(problem, size, dict(zip(names, operands)), dict(zip(names, axes)))
    results = primitive.bind(*folded, problem=wider, **params)
    return [_out_of_batch(size, problem.geometry.batch, result) for result in results]


def _out_of_batch(size: int, batch: int, array: Array) -> Array:
    return array.reshape(len(array), size, batch, *array.shape[2:]).swapaxes(0, 1)
