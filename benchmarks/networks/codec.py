"""An audio codec's encoder and decoder (Defossez et al. 2022), on one second at 24 kHz."""

from functools import partial
from typing import Any

import flax.linen as nn
from jax import Array

from .workload import Workload, linen_workload, regression, squared_error


class Codec(nn.Module):
    width: int
    strides: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, padding="REFLECT")

        def residual(x: Array) -> Array:
            return x + nn.Conv(x.shape[-1], (1,))(nn.elu(conv(x.shape[-1] // 2, (3,))(nn.elu(x))))

        x = conv(self.width, (7,))(x)
        for stride in self.strides:
            x = nn.Conv(2 * x.shape[-1], (2 * stride,), stride)(nn.elu(residual(x)))
        for stride in reversed(self.strides):
            x = residual(nn.ConvTranspose(x.shape[-1] // 2, (2 * stride,), (stride,))(nn.elu(x)))
        return conv(1, (7,))(nn.elu(x))


def workload(tiny: bool, dtype: Any) -> Workload:
    shape, width, strides = ((2, 64, 1), 4, (2, 4)) if tiny else ((32, 24000, 1), 32, (2, 4, 5, 8))
    return linen_workload(Codec(width, strides), regression(shape, shape), squared_error)
