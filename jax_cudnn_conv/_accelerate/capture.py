"""Traces a function together with what it does to Keras's variables and losses."""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax

from .._api.tracing import ARRAYS, trace


class Captured:
    """A traced call. Nothing that it changes is kept until `finish`.

    `owner` is the Keras layer that gets the losses which the function adds.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, kind: Any = ARRAYS, owner: Any = None
    ) -> None:
        with _scope_type(keras_on_jax())() as scope:
            outer = scope.original_scope
            wanted = getattr(outer, "wants_losses", getattr(outer, "collect_losses", False))
            scope.wants_losses = wanted or owner is not None

            def with_changes(*args: Any, **kwargs: Any) -> Any:
                return fn(*args, **kwargs), [v for _, v in scope.updates.values()], scope.losses

            self._traced = trace(with_changes, args, kwargs, kind)
        if scope.losses and wanted and owner is None:
            raise ValueError(
                "a Keras layer inside the function calls `add_loss`, and the model would not get "
                "that loss. Give `accelerate` the layer or the model itself."
            )
        if scope.losses and outer:
            # A layer knows its losses by `id`, and would claim a later one that reused an address.
            weakref.finalize(outer, scope.losses.clear)
        self._variables = [variable for variable, _ in scope.updates.values()]
        self._owner = owner
        self.jaxpr, self.arrays = self._traced.jaxpr, self._traced.arrays
        self.other_results = self._traced.outputs.others

    @property
    def inputs(self) -> list[Any]:
        """The arrays that it closes over too. Compiled in, a model's weights would take long."""
        return [*self.jaxpr.consts, *self.arrays]

    def evaluate(self, *inputs: Any) -> tuple[list[Any], int]:
        """Under `jit`, the second result lies on the program's devices even if it has no other."""
        count = len(self.jaxpr.consts)
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, inputs[:count], *inputs[count:]), 0

    def results(self, outputs: Sequence[Any]) -> Any:
        return self._traced.outputs.fill(outputs)[0][0]

    def finish(self, outputs: Sequence[Any]) -> Any:
        results, values, losses = self._traced.finish(outputs)
        for variable, value in zip(self._variables, values):
            variable.assign(value)
        for loss in losses if self._owner is not None else ():
            # A functional model's own method refuses.
            keras_on_jax().Layer.add_loss(self._owner, loss)
        return results


def keras_on_jax() -> Any:
    """Keras 3, if the program has imported it with JAX as its backend."""
    keras: Any = sys.modules.get("keras")
    return keras if hasattr(keras, "StatelessScope") and keras.config.backend() == "jax" else None


class _NoScope:
    original_scope = None

    def __init__(self) -> None:
        self.updates: dict[int, tuple[Any, Any]] = {}
        self.losses: list[Any] = []

    def __enter__(self) -> "_NoScope":
        return self

    def __exit__(self, *_: Any) -> None:
        pass


@cache
def _scope_type(keras: Any) -> Any:
    if keras is None:
        return _NoScope

    class Recording(keras.StatelessScope):
        """Keras's own would hide the values of the scope around it, such as `fit`'s."""

        def __init__(self) -> None:
            super().__init__(collect_losses=True)
            self.updates: dict[int, tuple[Any, Any]] = {}

        def add_update(self, update: tuple[Any, Any]) -> None:
            self.updates[id(update[0])] = update

        def get_current_value(self, variable: Any) -> Any:
            if id(variable) in self.updates:
                return self.updates[id(variable)][1]
            return self.original_scope and self.original_scope.get_current_value(variable)

    return Recording
