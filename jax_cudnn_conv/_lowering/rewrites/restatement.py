"""One description of a rewrite serves fprop, dgrad and wgrad.

It gives linear maps from x, w and y into the new problem. Operands go through their maps, and the
result comes back through the transpose of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._model.dtypes import widen
from ..._model.geometry import Geometry, Role, Shape
from ..._model.problem import Problem
from ..lax_steps import Operands, apply_prologue, finish_epilogue

Map = Callable[[Array], Array]
Convolve = Callable[[Problem, Array, Array, Operands], list[Array]]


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
    repeats_weights: bool = False  # So the new problem's dw holds partial sums.

    def bias_of(self, result: Role) -> Map | None:
        return self.x_bias if result == "x" else self.y_bias


Rewrite = Callable[[Problem], Restatement | None]


def run_restated(
    problem: Problem,
    restatement: Restatement,
    a: Array,
    b: Array,
    operands: Operands,
    convolve: Convolve,
) -> list[Array]:
    """Steps beside a map that copies are left to XLA, which makes them part of the copy."""
    map_result, map_bias = getattr(restatement, problem.result), restatement.bias_of(problem.result)
    extents = [step.extent for step in problem.epilogue]
    fused = len(extents) if map_bias else 0
    if "full" in extents[:fused] and not is_view(map_result, problem.result_shape):
        fused = extents.index("full")
    if fused < len(extents):

        def restated(head: Problem, a: Array, b: Array, operands: Operands) -> list[Array]:
            return run_restated(head, restatement, a, b, operands, convolve)

        return run_until(fused, problem, a, b, operands, restated)

    results = convolve(*restate(problem, restatement, a, b, operands))
    return [
        map_back(map_result, problem.result_shape, result).astype(problem.result_dtype)
        for result in results
    ]


def restate(
    problem: Problem, restatement: Restatement, a: Array, b: Array, operands: Operands
) -> tuple[Problem, Array, Array, Operands]:
    """The new problem and its operands. The restatement must have a map for each of those."""
    map_result, map_bias = getattr(restatement, problem.result), restatement.bias_of(problem.result)
    source = problem.prologue_of
    if problem.prologue and not is_view(
        getattr(restatement, source), problem.geometry.shape(source)
    ):
        problem, a, b = apply_prologue(problem, a, b)

    def map_operand(extent: str | None, operand: Array | None) -> Array | None:
        if operand is None or map_bias is None:
            return None
        if extent == "sample":
            operand = jnp.repeat(operand, restatement.geometry.batch // problem.geometry.batch, 1)
        return map_result(operand) if extent == "full" else map_bias(operand)

    a, b = (getattr(restatement, role)(array) for role, array in zip(problem.operands, (a, b)))
    inner = problem.but(geometry=restatement.geometry)
    if map_result is not unchanged:
        inner = inner.but(epilogue=tuple(replace(step, by_line=False) for step in inner.epilogue))
    if problem.op == "wgrad" and restatement.repeats_weights:
        inner = inner.with_wide_dw()
    extents = (step.extent for step in problem.epilogue)
    return inner, a, b, list(map(map_operand, extents, operands))


def run_until(
    value: int, problem: Problem, a: Array, b: Array, operands: Operands, convolve: Convolve
) -> list[Array]:
    """Gives `convolve` the epilogue as far as this value, and runs the rest in plain JAX."""
    head = problem.until(value).but(saved_at=problem.saved_at)
    return finish_epilogue(problem, value, convolve(head, a, b, operands[:value]), operands)


def is_view(forward: Map, shape: Shape) -> bool:
    """Whether the map leaves every element where it is in memory."""
    for eqn in jax.make_jaxpr(forward)(jax.ShapeDtypeStruct(shape, jnp.float32)).eqns:
        if eqn.primitive.name not in ("reshape", "transpose"):
            return False
        sizes = eqn.invars[0].aval.shape  # type: ignore[attr-defined]
        order = [axis for axis in eqn.params.get("permutation", ()) if sizes[axis] > 1]
        if order != sorted(order):
            return False
    return True


def map_back(forward: Map, shape: Shape, result: Array) -> Array:
    """The transpose of `forward`, with any sums in at least float32."""
    if forward is unchanged:
        return result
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
