"""A step with its operand as the caller has it."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from .._model.dtypes import widen
from .._model.steps import Step


@dataclass(frozen=True, eq=False)
class Applied:
    kind: str
    constant: float = 0.0
    # With the axes of the value that it meets, in the caller's layout. Any of them may be 1 long.
    operand: Array | None = None
    rounded: bool = False  # As in `Step`.

    def __call__(self, value: Array) -> Array:
        """Unfused."""
        result = Step(self.kind, self.constant).apply(widen(value), self.operand)
        return result.astype(value.dtype) if jnp.issubdtype(value.dtype, jnp.inexact) else result
