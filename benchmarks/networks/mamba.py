"""A Mamba block's projections, causal depthwise convolution and gate, with a decaying scan."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from .workload import Workload, linen_workload, regression, squared_error


class MambaBlock(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense, inner = partial(nn.Dense, dtype=self.dtype), 2 * x.shape[-1]
        u, gate = jnp.split(dense(2 * inner)(nn.LayerNorm(dtype=self.dtype)(x)), 2, -1)
        conv = nn.Conv(inner, (4,), padding="CAUSAL", feature_group_count=inner, dtype=self.dtype)
        u = nn.silu(conv(u))
        decay = nn.sigmoid(dense(inner)(dense(64)(u)))
        _, state = lax.associative_scan(
            lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, (1 - decay) * u), axis=1
        )
        return x + dense(x.shape[-1])(state * nn.silu(gate))


def workload(tiny: bool, dtype: Any) -> Workload:
    shape = (2, 8, 8) if tiny else (8, 2048, 1024)
    return linen_workload(MambaBlock(dtype), regression(shape, shape, dtype), squared_error)
