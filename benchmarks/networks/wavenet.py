"""A WaveNet's gated, causal and dilated layers."""

from functools import partial
from typing import Any

import flax.linen as nn
from jax import Array

from .workload import Workload, linen_workload, regression, squared_error


class WaveNet(nn.Module):
    width: int
    dilations: tuple[int, ...]
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, self.width, dtype=self.dtype)
        x, skips = conv((2,), padding="CAUSAL")(x), []
        for dilation in self.dilations:
            gate = partial(conv, (2,), padding="CAUSAL", kernel_dilation=dilation)
            skips.append(conv((1,))(nn.tanh(gate()(x)) * nn.sigmoid(gate()(x))))
            x += skips[-1]
        return conv((1,))(nn.relu(sum(skips[1:], skips[0])))


def workload(tiny: bool, dtype: Any) -> Workload:
    batch, length, width = (2, 32, 8) if tiny else (8, 8192, 64)
    model = WaveNet(width, (1, 4) if tiny else (1, 4, 16, 64, 256), dtype)
    data = regression((batch, length, 1), (batch, length, width), dtype)
    return linen_workload(model, data, squared_error)
