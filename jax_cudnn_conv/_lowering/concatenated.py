"""A convolution of a concatenation of channels, as one convolution for each part.

The primitives still see the whole input and give its whole gradient. XLA takes a slice of a
concatenation back to that part, so it writes neither.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._model.dtypes import VECTOR_BYTES
from .._model.geometry import Role, Shape
from .._model.problem import Problem
from .._model.steps import MAX_STEPS, Step
from .lax_steps import Operands
from .rewrites import Convolve

_MIN_BYTES = 2**24  # Of the whole input. Less is copied in the time of another launch.
_MIN_CHANNELS = 32
# Each further part writes and reads a partial sum, which is as large as the result.
_MAX_PARTIAL_SHARE = 0.75


def are_large_parts(sizes: Shape, dtype: jnp.dtype, elements: int) -> bool:
    """For so many channels each, and so many elements in all. A partial sum could overflow in
    float16."""
    return (
        len(sizes) > 1
        and dtype in (jnp.bfloat16, jnp.float32)
        and all(n >= _MIN_CHANNELS and n * dtype.itemsize % VECTOR_BYTES == 0 for n in sizes)
        and elements * dtype.itemsize >= _MIN_BYTES
    )


def parts_pay(sizes: Shape, dtype: jnp.dtype, of_input: int, of_result: int) -> bool:
    """For a layer without groups, whose input and result have so many elements."""
    cheap = (len(sizes) - 1) * of_result <= _MAX_PARTIAL_SHARE * of_input
    return cheap and are_large_parts(sizes, dtype, of_input)


def with_parts(problem: Problem, sizes: Shape) -> Problem:
    """For an input that is made of parts with so many channels, if it pays to keep them apart."""
    g, side = problem.geometry, problem.operands[0]
    pays = (
        parts_pay(sizes, problem.dtype, g.size(side), g.size(problem.result))
        and g.groups == 1
        and len(problem.epilogue) < MAX_STEPS
        and not (problem.lax_reason or problem.junction or problem.options.engines)
    )
    return problem.but(parts=sizes, parts_of=side) if pays else problem


class Part(NamedTuple):
    problem: Problem
    side: Role
    start: int
    stop: int

    def cut(self, role: Role, array: Array) -> Array:
        if role not in (self.side, "w"):
            return array
        return lax.slice_in_dim(array, self.start, self.stop, axis=_axis(self.side, role))

    def stated(self, a: Array, b: Array) -> tuple[Problem, Array, Array]:
        first, second = self.problem.operands
        return self.problem, self.cut(first, a), self.cut(second, b)


def _axis(side: Role, role: Role) -> int:
    return -2 if (side, role) == ("x", "w") else -1


def _parts(problem: Problem) -> Iterator[Part]:
    """The whole, if `vmap` or a mesh has changed the channels since."""
    g, side, sizes = problem.geometry, problem.parts_of, problem.parts
    if g.copies > 1 or g.shape(side)[-1] != sum(sizes):
        sizes = g.shape(side)[-1:]
    for size, stop in zip(sizes, accumulate(sizes)):
        own = g.but(channels=size) if side == "x" else g.but(features=size)
        yield Part(problem.but(geometry=own, parts=()), side, stop - size, stop)


def convolve_parts(
    problem: Problem, a: Array, b: Array, operands: Operands, run: Convolve
) -> list[Array]:
    if problem.result not in (problem.parts_of, "w"):
        return run(*last_part(problem, a, b, operands, run))
    each = [
        run(*part.stated(a, b), [x if x is None else part.cut(part.side, x) for x in operands])
        for part in _parts(problem)
    ]
    axis = _axis(problem.parts_of, problem.result)
    return [jnp.concatenate(results, axis) for results in zip(*each)]


def last_part(
    problem: Problem, a: Array, w: Array, operands: Operands, run: Convolve
) -> tuple[Problem, Array, Array, Operands]:
    """Runs the others. Their sum is one more step of this one."""
    *earlier, last = _parts(problem)
    add = Step("add", extent="full", dtype=problem.result_dtype)
    total: list[Array] = []
    for part in earlier:
        bare = part.problem.until(0).but(epilogue=(add,) * len(total))
        total = run(*part._replace(problem=bare).stated(a, w), total)
    _, a, w = last.stated(a, w)
    if not total:
        return last.problem, a, w, operands
    # Kernels start their sums from a bias, if it comes first.
    steps, saved_at = problem.epilogue, problem.saved_at
    at = int(bool(steps) and steps[0].adds and saved_at != 0)
    longer = last.problem.but(
        epilogue=(*steps[:at], add, *steps[at:]),
        saved_at=None if saved_at is None else saved_at + 1,
    )
    return longer, a, w, [*operands[:at], *total, *operands[at:]]


def backward_of_parts(
    problem: Problem,
    named: Mapping[str, Array],
    bias_dtype: jnp.dtype | None,
    run: Callable[..., dict[str, Array]],
) -> dict[str, Array]:
    """As `one_pass_backward`, which `run` is. Each part forms dz for itself."""
    roles: dict[str, Role] = {"a": problem.parts_of, "w": "w"}
    each = []
    for part in _parts(problem):
        own = {name: part.cut(roles[name], named[name]) for name in roles if name in named}
        each.append(run(part.problem, {**named, **own}, None if part.start else bias_dtype))
        if not each[-1]:
            return {}
    return each[0] | {
        name: jnp.concatenate([one[name] for one in each], _axis(problem.parts_of, roles[name]))
        for name in roles
        if name in each[0]
    }
