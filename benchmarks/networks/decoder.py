"""Latent diffusion's decoder (Rombach et al. 2022), one block a level: inference at 512x512."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from .diffusion import NormFirstBlock, norm_silu, upsample
from .workload import Workload


class Decoder(nn.Module):
    widths: tuple[int, ...]
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, kernel_size=(3, 3), dtype=self.dtype)
        x = conv(self.widths[0])(x)
        for width in self.widths[:-1]:
            x = conv(width)(upsample(NormFirstBlock(width, self.dtype)(x)))
        x = NormFirstBlock(self.widths[-1], self.dtype)(x)
        return conv(3)(norm_silu(x, self.dtype))


def workload(tiny: bool, dtype: Any) -> Workload:
    shape, widths = ((1, 4, 4, 4), (16, 8)) if tiny else ((4, 64, 64, 4), (512, 512, 256, 128))
    model = Decoder(widths, dtype)

    def init(key: Array) -> tuple[Any, Any]:
        state = dict(model.init(key, jnp.zeros(shape)))
        return state.pop("params"), state

    def loss(params: Any, state: Any, latents: Array) -> tuple[Array, Array]:
        outputs: Any = model.apply({"params": params, **state}, latents)
        return outputs[0, 0, 0].astype(jnp.float32).sum(), outputs

    return Workload(init, lambda key: jax.random.normal(key, shape), loss, optimizer=None)
