"""ResNet-50 v1.5 (He et al. 2016), with depths (3, 4, 6, 3) trimmed to (2, 3, 4, 2)."""

from functools import partial
from typing import Any

import flax.linen as nn
import optax  # type: ignore[import-untyped]
from jax import Array

from .workload import Workload, cross_entropy, labelled_images, linen_workload


class ResNet(nn.Module):
    depths: tuple[int, ...]
    width: int
    classes: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, use_bias=False, dtype=self.dtype)
        norm = partial(nn.BatchNorm, use_running_average=False, momentum=0.9, dtype=self.dtype)

        def bottleneck(x: Array, width: int, stride: int) -> Array:
            y = nn.relu(norm()(conv(width, (1, 1))(x)))
            y = nn.relu(norm()(conv(width, (3, 3), stride)(y)))
            # The customary scale of 0 would hide the branch's errors.
            y = norm(scale_init=nn.initializers.constant(0.2))(conv(4 * width, (1, 1))(y))
            if x.shape != y.shape:
                x = norm()(conv(4 * width, (1, 1), stride)(x))
            return nn.relu(x + y)

        x = nn.relu(norm()(conv(self.width, (7, 7), 2, padding=3)(x)))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        for stage, depth in enumerate(self.depths):
            for i in range(depth):
                x = bottleneck(x, self.width * 2**stage, 2 if stage > 0 and i == 0 else 1)
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))


def workload(tiny: bool, dtype: Any) -> Workload:
    batch, size, classes = (4, 32, 10) if tiny else (128, 224, 1000)
    depths, width = ((1, 1), 8) if tiny else ((2, 3, 4, 2), 64)
    model, data = ResNet(depths, width, classes, dtype), labelled_images(batch, size, classes)
    return linen_workload(model, data, cross_entropy, optimizer=optax.sgd(0.1, momentum=0.9))
