"""How `compare` and `explain` steer the `accelerate` calls inside the function that they trace."""

from dataclasses import dataclass

import jax


@dataclass(eq=False)
class Mode:
    routes: bool = True
    met: bool = False  # Set by an `accelerate` that was told not to route.


# A user context is part of jit's cache key, so a new mode is never given an earlier trace.
mode = jax.make_user_context(Mode())
