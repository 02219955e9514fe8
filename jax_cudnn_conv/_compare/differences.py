"""How far apart two results are."""

from math import inf
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Difference(NamedTuple):
    """Of one array among the results. A NaN or Inf on one side alone is infinitely far."""

    name: str
    absolute: float  # The largest in any element.
    largest: float  # Of lax's finite elements, in magnitude.

    @property
    def relative(self) -> float:
        return self.absolute / self.largest if self.largest else inf if self.absolute else 0.0


def differences(found: Any, expected: Any) -> tuple[Difference, ...]:
    """The largest first. By absolute size, since a gradient that should be 0 is all rounding."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves_with_path(expected), strict=True)
    each = (
        _difference(f"result{jax.tree_util.keystr(path)}", ours, theirs)
        for ours, (path, theirs) in pairs
        if isinstance(theirs, jax.Array) and theirs.dtype != jax.dtypes.float0
    )
    return tuple(sorted(each, key=lambda difference: -difference.absolute))


def _difference(name: str, found: jax.Array, expected: jax.Array) -> Difference:
    a, b = _wide(found), _wide(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, abs(a - b))
    absolute = np.where(np.isnan(apart), inf, apart).max(initial=0)
    return Difference(name, float(absolute), float(abs(b).max(initial=0, where=np.isfinite(b))))


def _wide(array: jax.Array) -> np.ndarray:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).astype(np.complex128 if jnp.iscomplexobj(array) else np.float64)
