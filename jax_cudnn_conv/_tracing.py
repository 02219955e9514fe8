"""Traces a user's function whose arguments and results need not all be arrays."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


@dataclass(frozen=True)
class Skeleton:
    """A pytree with its arrays taken out."""

    structure: Any
    leaves: tuple[Any, ...]  # With `...` for each array.

    @classmethod
    def of(cls, tree: Any) -> tuple["Skeleton", list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        kept = tuple(... if _is_array(leaf) else (leaf,) for leaf in leaves)
        return cls(structure, kept), list(filter(_is_array, leaves))

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.structure.unflatten(next(rest) if x is ... else x[0] for x in self.leaves)


@dataclass(frozen=True)
class Traced:
    """`jaxpr` takes `arrays`, and gives the results' arrays and then the new values of `changed`."""

    jaxpr: ClosedJaxpr
    arrays: list[Any]
    results: Skeleton
    changed: list[Any]  # The caller's nnx variables that the function assigned to.

    def finish(self, outputs: Sequence[Any]) -> Any:
        split = len(outputs) - len(self.changed)
        for variable, value in zip(self.changed, outputs[split:]):
            variable.set_raw_value(value)
        return self.results.fill(outputs[:split])

    def run(self, jaxpr: ClosedJaxpr) -> Any:
        return self.finish(jaxpr_as_fun(jaxpr)(*self.arrays))


def trace(fn: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
    arguments, arrays = Skeleton.of((args, kwargs))
    found: list[Any] = []

    def flat(*tracers: Any) -> list[Any]:
        inner_args, inner_kwargs = arguments.fill(tracers)
        results, outputs = Skeleton.of(fn(*inner_args, **inner_kwargs))
        found.append(results)
        return outputs

    return Traced(jax.make_jaxpr(flat)(*arrays), arrays, found[0], [])
