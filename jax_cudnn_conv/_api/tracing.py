"""Traces a user's function whose arguments and results need not all be arrays."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

ARRAYS = jax.Array | np.ndarray


@dataclass(frozen=True)
class Skeleton:
    """A pytree with some kind of leaf taken out."""

    structure: Any
    leaves: tuple[Any, ...]  # With `...` for each one taken, and the others each in a tuple.

    @classmethod
    def of(cls, tree: Any, kind: Any) -> tuple["Skeleton", list[Any]]:
        def is_taken(node: Any) -> bool:
            # JAX has no type for an array of strings or of objects.
            foreign = isinstance(node, np.ndarray) and node.dtype.kind in "OSUTMm"
            return isinstance(node, kind) and not (foreign or isinstance(node, jax.Ref))

        leaves, structure = jax.tree.flatten(tree, is_leaf=is_taken)
        kept = tuple(... if is_taken(leaf) else (leaf,) for leaf in leaves)
        return cls(structure, kept), list(filter(is_taken, leaves))

    @property
    def others(self) -> list[Any]:
        return [leaf[0] for leaf in self.leaves if leaf is not ...]

    def fill(self, taken: Sequence[Any]) -> Any:
        rest = iter(taken)
        return self.structure.unflatten(next(rest) if x is ... else x[0] for x in self.leaves)


def _differ(old: tuple[list[Any], Any], new: tuple[list[Any], Any]) -> bool:
    """Of two flattened pytrees."""
    return old[1] != new[1] or any(a is not b for a, b in zip(old[0], new[0]))


class NnxArguments:
    """The Flax nnx objects among the arguments. Their variables may be shared, and assigned to."""

    def __init__(self, arguments: Any) -> None:
        nnx: Any = sys.modules.get("flax.nnx")
        self._nnx = nnx
        kinds = (nnx.Pytree, nnx.Variable) if nnx else ()
        self._skeleton, self._objects = Skeleton.of(arguments, kinds)
        split: Any = nnx.split(self._objects) if self._objects else (None, None)
        self._graph, self._state = split
        self.pytree = (self._skeleton.leaves, self._state)

    def call(self, fn: Callable[..., Any], pytree: Any) -> tuple[Any, Any]:
        """The results of `fn` on copies made from `pytree`, and the state that it changed."""
        leaves, state = pytree
        # The variables in `state` are new already, and a copy would part a ref from its owner.
        objects = self._nnx.merge(self._graph, state, copy=False) if self._objects else []
        before = [jax.tree.flatten(old) for _, old in self._flat(state)] if objects else []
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
            for old, (path, new) in zip(before, self._flat(after))
            if _differ(old, jax.tree.flatten(new))
        ]
        return results, self._nnx.from_flat_state(changed) if changed else None

    def update(self, changed: Any) -> None:
        if changed is None:
            return
        originals = dict(self._flat(self._state))
        for path, _ in self._flat(changed):
            if isinstance(variable := originals[path], self._nnx.Variable):
                # Unlike `update`, this refuses a variable from outside an enclosing `jit`.
                variable.set_raw_value(variable.get_raw_value())
        self._nnx.update(self._objects, changed)

    def _flat(self, state: Any) -> Any:
        return self._nnx.to_flat_state(state)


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


def trace_flat(fn: Callable[..., Any], arrays: Sequence[Any]) -> tuple[ClosedJaxpr, Skeleton]:
    """A jaxpr that gives the arrays among the results of `fn`, and the rest of those results."""
    found: list[Skeleton] = []

    def flat(*tracers: Any) -> list[Any]:
        outputs, output_arrays = Skeleton.of(fn(*tracers), jax.Array | jax.core.Tracer)
        found.append(outputs)
        return output_arrays

    return jax.make_jaxpr(flat)(*arrays), found[0]


def trace(fn: Callable[..., Any], args: Any, kwargs: Any, kind: Any = ARRAYS) -> Traced:
    """Arguments of another kind, refs among them, are closed over."""
    arguments = NnxArguments((args, kwargs))
    inputs, arrays = Skeleton.of(arguments.pytree, kind)
    jaxpr, outputs = trace_flat(lambda *tracers: arguments.call(fn, inputs.fill(tracers)), arrays)
    return Traced(jaxpr, arrays, outputs, arguments)
