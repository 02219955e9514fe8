"""How `compare`, `explain` and `plan` steer the `accelerate` calls in the function they trace."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jax.extend.core import Var

from .._model.architectures import Architecture


class Note(NamedTuple):
    weights: str | None = None  # Their path in the arguments.
    stopped: str | None = None
    advice: str | None = None
    upsamples: bool = False  # Which is then part of its weights, and no step.


@dataclass(eq=False)
class Mode:
    routes: bool = True
    met: bool = False  # Set by an `accelerate` that was told not to route.
    notes: dict[str, Note] | None = None  # If they are wanted, by the scope of each layer.
    names: dict[Var, str] = field(default_factory=dict)  # Of the arguments.
    architecture: Architecture | None = None  # To plan for, in place of the first device's.


# A user context is part of jit's cache key, so a new mode is never given an earlier trace.
mode = jax.make_user_context(Mode())
