"""Steps and their derivatives in plain JAX, for where no kernel applies them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._model.dtypes import widen
from .._model.problem import Problem
from .._model.steps import (
    SLOPE,
    TOTAL,
    Derivative,
    Extent,
    Gate,
    Steps,
    operand_name,
    operand_names,
)

Operands = Sequence[Array | None]  # One for each step.


def operands_in(steps: Steps, named: Mapping[str, Array]) -> Operands:
    return [named.get(operand_name(i)) for i in range(len(steps))]


def by_step(steps: Steps, given: Sequence[Array]) -> Operands:
    """From the operands of those steps that have one."""
    return operands_in(steps, dict(zip(operand_names(steps), given)))


def _lined_up(operand: Array | None, ndim: int) -> Any:
    if operand is None:
        return None
    return jnp.expand_dims(widen(operand), range(operand.ndim - 1, ndim - 1))


def values(steps: Steps, z: Array, operands: Operands = ()) -> list[Array]:
    """The input and each step's result, unrounded."""
    found = [widen(z)]
    for step, operand in zip(steps, operands or [None] * len(steps)):
        found.append(step.apply(found[-1], _lined_up(operand, z.ndim)))
    return found


def apply_prologue(problem: Problem, a: Array, b: Array) -> tuple[Problem, Array, Array]:
    if not problem.prologue:
        return problem, a, b
    a, b = (
        values(problem.prologue, x)[-1].astype(x.dtype) if role == problem.prologue_of else x
        for role, x in zip(problem.operands, (a, b))
    )
    return problem.but(prologue=()), a, b


def gated(gate: Gate, z: Array, axis: int = -1) -> Array:
    first, second = (values(steps, half)[-1] for steps, half in zip(gate, jnp.split(z, 2, axis)))
    return (first * second).astype(z.dtype)


def operands_back(problem: Problem, named: Mapping[str, Array]) -> list[Array]:
    """Those of `problem.input_gradient()`. "carried" is the other readers' gradient."""
    operands = values(problem.prologue[:-1], named["a"]) if problem.prologue else []
    operands += [
        named[name] for name in ["carried"] * problem.carries + ["a"] * len(problem.made_by)
    ]
    return [operand.astype(problem.dtype) for operand in operands]


def finish_epilogue(
    problem: Problem, done: int, results: Sequence[Array], operands: Operands
) -> list[Array]:
    """The results of `problem`, from those of its first `done` steps."""
    later = values(problem.epilogue[done:], results[0], operands[done:])
    kept = list(results[1:])
    if problem.keeps and not kept:
        kept = [later[(problem.saved_at or 0) - done]]
    return [result.astype(problem.result_dtype) for result in (later[-1], *kept)]


def convolve_nothing(problem: Problem, operands: Operands) -> list[Array]:
    """The results of a problem in which some size is zero."""
    return finish_epilogue(problem, 0, [jnp.zeros(problem.result_shape, problem.dtype)], operands)


def _replay(
    derivative: Derivative, saved_at: int | None, named: Mapping[str, Array]
) -> dict[int, Array]:
    if saved_at is None or not derivative.values_read:
        return {}
    steps, replayed = derivative.steps, slice(saved_at, max(derivative.values_read))
    later = values(steps[replayed], named["saved"], operands_in(steps, named)[replayed])
    return dict(enumerate(later, saved_at))


def pull_back(
    derivative: Derivative, saved_at: int | None, named: Mapping[str, Array]
) -> dict[str, Array]:
    """From dy, the gradients of the wanted operands and that of the input, as "z". Unrounded."""
    steps, known = derivative.steps, _replay(derivative, saved_at, named)
    gradients, dz = {}, widen(named["dy"])
    shape = named.get("saved", dz).shape
    for i, step in reversed(list(enumerate(steps))):
        operand = _lined_up(named.get(operand_name(i)), dz.ndim)
        if i in derivative.of_operands and step.row.operand_gradient:
            terms = jnp.broadcast_to(step.row.operand_gradient(dz, known.get(i), operand), shape)
            summed = range(len(step.operand_shape(dz.shape)) - 1, dz.ndim - 1)
            gradients[operand_name(i)] = terms.sum(summed, dtype=terms.dtype)
        if i in derivative.crossed:
            dz = step.gradient(dz, known.get(i), known.get(i + 1), operand)
    return gradients | {"z": dz}


def totals(
    steps: Steps, wanted: tuple[str, ...], extent: Extent, named: Mapping[str, Array]
) -> dict[str, Array]:
    """Of the steps applied to "saved": TOTAL, SLOPE, or the total's gradient by an operand."""
    output = values(steps, named["saved"], operands_in(steps, named))[-1]
    summed = range(1 + (extent == "sample"), output.ndim - 1)
    derivative = Derivative(steps, [name for name in wanted if name != TOTAL])
    found = pull_back(derivative, 0, {**named, "dy": jnp.ones((1,) * output.ndim, output.dtype)})
    slopes = jnp.broadcast_to(found["z"], output.shape)
    return found | {TOTAL: output.sum(summed), SLOPE: slopes.sum(summed)}


def push_forward(
    steps: Steps,
    saved_at: int | None,
    named: Mapping[str, Array],
    dots: Mapping[str, Array],
    shape: Sequence[int],
) -> Array:
    """The output's tangent, from those of the operands and that of the input, "z". Unrounded."""
    known = _replay(Derivative(steps, tuple(dots)), saved_at, named)
    total: Any = _lined_up(dots.get("z"), len(shape))
    for i, step in enumerate(steps):
        operand = _lined_up(named.get(operand_name(i)), len(shape))
        if total is not None:
            total = step.gradient(total, known.get(i), known.get(i + 1), operand)
        if operand_name(i) in dots and step.row.operand_gradient:
            dot = jnp.broadcast_to(_lined_up(dots[operand_name(i)], len(shape)), shape)
            term = step.row.operand_gradient(dot, known.get(i), operand)
            total = term if total is None else total + term
    return total
