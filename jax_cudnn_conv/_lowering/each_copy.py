"""Runs large copies as slices of one call, so that each is stated as a layer of its own."""

from collections.abc import Callable
from typing import Any

import jax

from .._model.problem import Problem
from .slicing import share


def for_each_copy(run: Callable[..., Any], problem: Problem, *arrays: Any, devices: int) -> Any:
    """`run(problem, *arrays, devices=...)` takes and gives trees of arrays, copies first."""
    g = problem.geometry
    single, (_, of_batch) = problem.but(geometry=g.but(copies=1)), share(g.copies, g.batch, devices)

    def one(*own: Any) -> Any:
        results = run(single, *jax.tree.map(lambda x: x[None], own), devices=of_batch)
        return jax.tree.map(lambda result: result[0], results)

    return jax.vmap(one)(*arrays)
