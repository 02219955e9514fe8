"""EfficientNet-B0 (Tan and Le 2019), with at most two blocks a stage: 12 of the 16."""

from functools import partial
from typing import Any

import flax.linen as nn
from jax import Array

from .workload import Workload, cross_entropy, labelled_images, linen_workload

# Expansion, width, blocks, stride and window.
_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 2, 2, 3),
    (6, 112, 2, 1, 5),
    (6, 192, 2, 2, 5),
    (6, 320, 1, 1, 3),
)
_TINY_STAGES = ((1, 8, 1, 1, 3), (2, 12, 1, 2, 5))


class EfficientNet(nn.Module):
    stem: int
    stages: tuple[tuple[int, ...], ...]
    top: int
    classes: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, dtype=self.dtype)

        def conv_norm(x: Array, width: int, window: int, stride: int = 1, groups: int = 1) -> Array:
            x = conv(width, (window, window), stride, feature_group_count=groups, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False, epsilon=1e-3, dtype=self.dtype)(x)

        def mbconv(x: Array, expansion: int, width: int, stride: int, window: int) -> Array:
            hidden = expansion * x.shape[-1]
            y = nn.silu(conv_norm(x, hidden, 1)) if expansion > 1 else x
            y = nn.silu(conv_norm(y, hidden, window, stride, groups=hidden))
            squeezed = nn.silu(conv(x.shape[-1] // 4, (1, 1))(y.mean((1, 2), keepdims=True)))
            y = conv_norm(y * nn.sigmoid(conv(hidden, (1, 1))(squeezed)), width, 1)
            return x + y if x.shape == y.shape else y

        x = nn.silu(conv_norm(x, self.stem, 3, 2))
        for expansion, width, blocks, stride, window in self.stages:
            for i in range(blocks):
                x = mbconv(x, expansion, width, stride if i == 0 else 1, window)
        x = nn.silu(conv_norm(x, self.top, 1))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))


def workload(tiny: bool, dtype: Any) -> Workload:
    batch, size, classes = (4, 16, 10) if tiny else (128, 224, 1000)
    stem, stages, top = (8, _TINY_STAGES, 32) if tiny else (32, _STAGES, 1280)
    model = EfficientNet(stem, stages, top, classes, dtype)
    return linen_workload(model, labelled_images(batch, size, classes), cross_entropy)
