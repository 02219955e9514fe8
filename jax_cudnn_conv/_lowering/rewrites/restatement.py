"""One description of a rewrite serves fprop, dgrad and wgrad.

It gives linear maps from x, w and y into the new problem. Operands go through their maps, and the
result comes back through the transpose of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._model.activations import widen
from ..._model.geometry import Geometry, Role, Shape
from ..._model.problem import Problem
from ..epilogue import apply_epilogue

Map = Callable[[Array], Array]
Convolve = Callable[[Problem, Array, Array, Array | None], list[Array]]


def unchanged(array: Array) -> Array:
    return array


@dataclass(frozen=True)
class Restatement:
    geometry: Geometry
    x: Map = unchanged
    w: Map = unchanged
    y: Map = unchanged
    # The same for a bias of x's channels or y's. None if the epilogue has to wait for the result.
    x_bias: Map | None = unchanged
    y_bias: Map | None = unchanged

    def bias_of(self, result: Role) -> Map | None:
        return self.x_bias if result == "x" else self.y_bias


Rewrite = Callable[[Problem], Restatement | None]


def run_restated(
    problem: Problem,
    restatement: Restatement,
    a: Array,
    b: Array,
    bias: Array | None,
    convolve: Convolve,
) -> list[Array]:
    a, b = (getattr(restatement, role)(array) for role, array in zip(problem.operands, (a, b)))
    inner = problem.but(geometry=restatement.geometry)

    def back(result: Array) -> Array:
        shape = problem.geometry.shape(problem.result)
        return map_back(getattr(restatement, problem.result), shape, result)

    map_bias = restatement.bias_of(problem.result)
    if map_bias is None:
        (linear,) = convolve(inner.making(problem.result), a, b, None)
        return apply_epilogue(problem, back(linear), bias)
    return [
        back(result) for result in convolve(inner, a, b, None if bias is None else map_bias(bias))
    ]


def map_back(forward: Map, shape: Shape, result: Array) -> Array:
    """The transpose of `forward`, with any sums in at least float32."""
    # Only a map that repeats elements turns into sums, and such a map makes more of them.
    wide = widen(result) if result.size > prod(shape) else result
    (back,) = jax.linear_transpose(forward, jax.ShapeDtypeStruct(shape, wide.dtype))(wide)
    return back.astype(result.dtype)


def pad_axes(array: Array, first_axis: int, amounts: Sequence[tuple[int, int]]) -> Array:
    """Adds zeros around consecutive axes, or crops where an amount is negative."""
    if not any(low or high for low, high in amounts):
        return array
    config = [(0, 0, 0)] * array.ndim
    config[first_axis : first_axis + len(amounts)] = [(low, high, 0) for low, high in amounts]
    return lax.pad(array, jnp.zeros((), array.dtype), config)
