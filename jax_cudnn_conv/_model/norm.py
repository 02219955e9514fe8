"""A layer or RMS norm: the one kind whose sums and steps fit in a single pass."""

from dataclasses import dataclass

import jax.numpy as jnp

from .dtypes import VECTOR_BYTES
from .steps import Steps

_MAX_CHANNELS = 1024  # A warp holds a position's channels in its registers.


@dataclass(frozen=True)
class Spread:
    """The mean square of a position's channels, plus epsilon."""

    centres: bool  # Their mean is subtracted first.
    epsilon: float
    clamps: bool = False  # Epsilon is a lower bound instead.


@dataclass(frozen=True)
class Norm:
    spread: Spread  # The channels are divided by its root.
    steps: Steps  # After that. Their operands are float32, with a value for each channel.
    dtype: jnp.dtype  # Of the result: that of the data, or float32.


def kernel_takes(channels: int, dtype: jnp.dtype) -> bool:
    narrow = dtype.name in ("bfloat16", "float16", "float32")
    return narrow and channels <= _MAX_CHANNELS and channels * dtype.itemsize % VECTOR_BYTES == 0
