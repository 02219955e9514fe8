"""Eight seeds of the Atari network (Mnih et al. 2015) under one vmap, each with its own weights."""

from typing import Any

import flax.linen as nn
import jax
from jax import Array

from .workload import Workload, regression, squared_error

_ACTIONS = 18


class Atari(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width, window, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            x = nn.relu(nn.Conv(width, (window, window), stride, "VALID")(x))
        return nn.Dense(_ACTIONS)(nn.relu(nn.Dense(512)(x.reshape(len(x), -1))))


def workload(tiny: bool, dtype: Any) -> Workload:
    count, batch, size = (2, 2, 36) if tiny else (8, 256, 84)
    model = Atari()
    data = regression((count, batch, size, size, 4), (count, batch, _ACTIONS))

    def init(key: Array) -> tuple[Any, Any]:
        return jax.vmap(model.init)(jax.random.split(key, count), data(key)[0]), {}

    def loss(params: Any, state: Any, batch: tuple[Array, Array]) -> tuple[Array, Any]:
        values: Any = jax.vmap(model.apply)(params, batch[0])
        return squared_error(values, batch[1]), state

    return Workload(init, data, loss)
