"""A layer or RMS norm as a custom call. Operands and their gradients go by name."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from .._model.norm import Norm
from . import workspace
from .custom_call import custom_call, gradient_role
from .matrices import Matrices, describe_by_matrix


def forward(norm: Norm, x: Array, operands: Mapping[str, Array], devices: int) -> Array:
    matrices = Matrices(x.shape, False, devices)
    description = _describe(norm, x, matrices) | {"op": "norm", "workspace": 0}
    outputs = {"y": ShapeDtypeStruct(matrices.shape(True), norm.dtype)}
    (y,) = custom_call(description, _inputs(matrices, operands, x=x), outputs).values()
    return matrices.join(matrices.cut, x.shape, y)


def backward(
    norm: Norm,
    x: Array,
    operands: Mapping[str, Array],
    dy: Array,
    wanted: Sequence[str],
    devices: int,
) -> dict[str, Array]:
    """The gradient of x, and of those operands that are `wanted`."""
    matrices, summed = Matrices(x.shape, False, devices), [n for n in wanted if n in operands]
    room = workspace.for_sums(matrices.count, matrices.rows, matrices.features, x.dtype.itemsize)
    description = _describe(norm, x, matrices)
    description |= {"op": "norm_backward", "workspace": len(summed) * room}
    outputs = {"dx": ShapeDtypeStruct(matrices.shape(True), x.dtype)}
    for name in summed:
        outputs[gradient_role(name)] = ShapeDtypeStruct(matrices.shape(False), jnp.float32)
    dx, *sums = custom_call(description, _inputs(matrices, operands, x=x, y=dy), outputs).values()
    return {"x": matrices.join(matrices.cut, x.shape, dx)} | {
        name: matrices.join(matrices.spread, operands[name].shape, parts)
        for name, parts in zip(summed, sums)
    }


def _inputs(matrices: Matrices, operands: Mapping[str, Array], **full: Array) -> dict[str, Array]:
    cut = {role: matrices.cut(array) for role, array in full.items()}
    return cut | {name: matrices.spread(operand) for name, operand in operands.items()}


def _describe(norm: Norm, x: Array, matrices: Matrices) -> dict[str, Any]:
    return {
        "dtype": x.dtype.name,
        "batch": matrices.count,
        "channels": matrices.features,
        "features": matrices.features,
        "x_size": [matrices.rows],
        "y_size": [matrices.rows],
        **asdict(norm.spread),
        "epilogue": describe_by_matrix(norm.steps),
    }
