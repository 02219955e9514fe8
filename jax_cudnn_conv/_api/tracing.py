"""Traces a user's function whose arguments and results need not all be arrays."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun


@dataclass(frozen=True)
class Skeleton:
    """A pytree with some kind of leaf taken out."""

    structure: Any
    leaves: tuple[Any, ...]  # With `...` for each one taken, and the others each in a tuple.

    @classmethod
    def of(cls, tree: Any, kind: Any = jax.Array | np.ndarray) -> tuple["Skeleton", list[Any]]:
        leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, kind))
        kept = tuple(... if isinstance(leaf, kind) else (leaf,) for leaf in leaves)
        return cls(structure, kept), [leaf for leaf in leaves if isinstance(leaf, kind)]

    def fill(self, taken: Sequence[Any]) -> Any:
        rest = iter(taken)
        return self.structure.unflatten(next(rest) if x is ... else x[0] for x in self.leaves)


class NnxArguments:
    """The Flax nnx objects among the arguments. Their variables may be shared, and assigned to."""

    def __init__(self, arguments: Any) -> None:
        nnx: Any = sys.modules.get("flax.nnx")
        self._nnx = nnx
        kinds = (nnx.Pytree, nnx.Variable) if nnx else ()
        self._skeleton, self._objects = Skeleton.of(arguments, kinds)
        split: Any = nnx.split(self._objects) if self._objects else (None, None)
        self._graph, state = split
        self.pytree = (self._skeleton.leaves, state)

    def call(self, fn: Callable[..., Any], pytree: Any) -> tuple[Any, Any]:
        """The results of `fn` on copies made from `pytree`, and the state that it changed."""
        leaves, state = pytree
        objects = self._nnx.merge(self._graph, state, copy=True) if self._objects else []
        args, kwargs = Skeleton(self._skeleton.structure, leaves).fill(objects)
        results = fn(*args, **kwargs)
        if not objects:
            return results, None
        graph, after = self._nnx.split(objects)
        if graph != self._graph:
            raise ValueError(
                "the function adds, removes or rebinds an attribute of an nnx argument, as `sow` "
                "does, and that change would be lost. Only updates to existing variables are kept: "
                "create the attribute beforehand, or return the value."
            )
        changed = [
            (path, new)
            for (path, old), (_, new) in zip(*map(self._nnx.to_flat_state, (state, after)))
            if any(a is not b for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new)))
        ]
        return results, self._nnx.from_flat_state(changed) if changed else None

    def update(self, changed: Any) -> None:
        if changed is not None:
            self._nnx.update(self._objects, changed)


@dataclass(frozen=True)
class Traced:
    """`jaxpr` takes `arrays`, and gives the arrays of the results and of the changed nnx state."""

    jaxpr: ClosedJaxpr
    arrays: list[Any]
    outputs: Skeleton
    arguments: NnxArguments

    def finish(self, outputs: Sequence[Any]) -> Any:
        results, changed = self.outputs.fill(outputs)
        self.arguments.update(changed)
        return results

    def run(self, jaxpr: ClosedJaxpr) -> Any:
        return self.finish(jaxpr_as_fun(jaxpr)(*self.arrays))


def trace_flat(fn: Callable[..., Any], arrays: Sequence[Any]) -> tuple[ClosedJaxpr, Skeleton]:
    """A jaxpr that gives the arrays among the results of `fn`, and the rest of those results."""
    found: list[Skeleton] = []

    def flat(*tracers: Any) -> list[Any]:
        outputs, output_arrays = Skeleton.of(fn(*tracers), jax.Array)
        found.append(outputs)
        return output_arrays

    return jax.make_jaxpr(flat)(*arrays), found[0]


def trace(fn: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
    arguments = NnxArguments((args, kwargs))
    inputs, arrays = Skeleton.of(arguments.pytree)
    jaxpr, outputs = trace_flat(lambda *tracers: arguments.call(fn, inputs.fill(tracers)), arrays)
    return Traced(jaxpr, arrays, outputs, arguments)
