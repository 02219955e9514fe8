"""U-Net (Ronneberger et al. 2015), with SAME padding."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from .workload import Workload, linen_workload


class UNet(nn.Module):
    widths: tuple[int, ...]
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, dtype=self.dtype, kernel_init=nn.initializers.he_normal())

        def double_conv(x: Array, width: int) -> Array:
            x = nn.relu(conv(width, (3, 3))(x))
            return nn.relu(conv(width, (3, 3))(x))

        skips = []
        for width in self.widths[:-1]:
            skips.append(double_conv(x, width))
            x = nn.max_pool(skips[-1], (2, 2), strides=(2, 2))
        x = double_conv(x, self.widths[-1])
        for width in reversed(self.widths[:-1]):
            x = nn.ConvTranspose(width, (2, 2), strides=(2, 2), dtype=self.dtype)(x)
            x = double_conv(jnp.concatenate([skips.pop(), x], axis=-1), width)
        return nn.sigmoid(nn.Conv(1, (1, 1), dtype=self.dtype)(x))


def _dice(probabilities: Array, masks: Array) -> Array:
    total = partial(jnp.sum, axis=(1, 2, 3))
    overlap = 2 * total(probabilities * masks) + 1
    return 1 - jnp.mean(overlap / (total(probabilities) + total(masks) + 1))


def workload(tiny: bool, dtype: Any) -> Workload:
    batch, size, widths = (2, 16, (8, 16, 32)) if tiny else (16, 256, (64, 128, 256, 512, 1024))

    def data(key: Array) -> tuple[Array, Array]:
        images = jax.random.normal(key, (batch, size, size, 3))
        return images, (images.sum(-1, keepdims=True) > 0).astype(jnp.float32)

    return linen_workload(UNet(widths, dtype), data, _dice)
