"""A diffusion U-Net (Ho et al. 2020) at 64x64, with one block a level and no attention."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from .workload import Workload, linen_workload, regression, squared_error


def upsample(x: Array) -> Array:
    return jax.image.resize(x, (len(x), 2 * x.shape[1], 2 * x.shape[2], x.shape[3]), "nearest")


def norm_silu(x: Array, dtype: Any) -> Array:
    return nn.silu(nn.GroupNorm(min(32, x.shape[-1] // 2), dtype=dtype)(x))


class NormFirstBlock(nn.Module):
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, time: Array | None = None) -> Array:
        conv = partial(nn.Conv, self.width, dtype=self.dtype)
        y = conv((3, 3))(norm_silu(x, self.dtype))
        if time is not None:
            y = y + nn.Dense(self.width, dtype=self.dtype)(nn.silu(time))[:, None, None]
        y = conv((3, 3))(norm_silu(y, self.dtype))
        return y + (x if x.shape[-1] == self.width else conv((1, 1))(x))


class DiffusionUNet(nn.Module):
    widths: tuple[int, ...]
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, kernel_size=(3, 3), dtype=self.dtype)
        # Stands for the noise level.
        time = nn.Dense(4 * self.widths[0], dtype=self.dtype)(jnp.sin(x[:, 0, :, 0]))
        x, skips = conv(self.widths[0])(x), []
        for width in self.widths[:-1]:
            skips.append(NormFirstBlock(width, self.dtype)(x, time))
            x = conv(width, strides=2)(skips[-1])
        x = NormFirstBlock(self.widths[-1], self.dtype)(x, time)
        for width in reversed(self.widths[:-1]):
            x = jnp.concatenate([conv(x.shape[-1])(upsample(x)), skips.pop()], axis=-1)
            x = NormFirstBlock(width, self.dtype)(x, time)
        return conv(3)(norm_silu(x, self.dtype))


def workload(tiny: bool, dtype: Any) -> Workload:
    shape, widths = ((2, 8, 8, 3), (8, 16)) if tiny else ((64, 64, 64, 3), (128, 256, 256))
    return linen_workload(DiffusionUNet(widths, dtype), regression(shape, shape), squared_error)
