"""IMPALA's residual network (Espeholt et al. 2018) on 64x64 frames."""

from typing import Any

import flax.linen as nn
from jax import Array

from .workload import Workload, cross_entropy, labelled_images, linen_workload

_ACTIONS = 15


class Impala(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in self.widths:
            x = nn.max_pool(nn.Conv(width, (3, 3))(x), (3, 3), strides=(2, 2), padding="SAME")
            for _ in range(2):
                x = x + nn.Conv(width, (3, 3))(nn.relu(nn.Conv(width, (3, 3))(nn.relu(x))))
        return nn.Dense(_ACTIONS)(nn.relu(nn.Dense(256)(nn.relu(x).reshape(len(x), -1))))


def workload(tiny: bool, dtype: Any) -> Workload:
    batch, size, widths = (2, 8, (4, 8)) if tiny else (1024, 64, (16, 32, 32))
    return linen_workload(Impala(widths), labelled_images(batch, size, _ACTIONS), cross_entropy)
