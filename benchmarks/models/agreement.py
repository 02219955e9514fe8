"""Compares first steps through sketches, which are small enough to store with the results."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

# Of the operands of a product: float32 runs as TF32.
ROUNDING = {"bfloat16": 2**-8, "float32": 2**-11}

# The "loss" and "gradients" of a step or, for inference, its "output".
Outcome = Mapping[str, list[float]]

_BUCKETS = 512


def sketch(arrays: Iterable[Any]) -> list[float]:
    """Sums of all elements with fixed random signs. Distances are kept to about 3%."""
    rng, sums = np.random.default_rng(0), np.zeros(_BUCKETS)
    for array in arrays:
        values = np.asarray(array, np.float32).ravel()
        signed = values * (2 * rng.integers(0, 2, len(values), np.int8) - 1)
        rows = np.pad(signed, (0, -len(signed) % _BUCKETS)).reshape(-1, _BUCKETS)
        # Rolled, so that small arrays do not all share the first buckets.
        sums += np.roll(rows.sum(0, np.float64), rng.integers(_BUCKETS))
    return sums.tolist()


def errors(found: Outcome, expected: Outcome) -> dict[str, float]:
    """The norm of each difference over that of the expected value."""
    with np.errstate(all="ignore"):
        return {
            name: float(np.linalg.norm(np.subtract(found[name], values)) / np.linalg.norm(values))
            for name, values in expected.items()
        }


def agrees(found: Mapping[str, float], sensitivity: Mapping[str, float], dtype: str) -> bool:
    """A deep network magnifies rounding, so the bound is what one more rounding does to lax."""
    return all(error <= 2 * (sensitivity[name] + ROUNDING[dtype]) for name, error in found.items())
