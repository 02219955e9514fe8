"""ConvNeXt-T (Liu et al. 2022) in nnx, with depths (3, 3, 9, 3) trimmed to (2, 2, 6, 2)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from .workload import Workload, cross_entropy, labelled_images


class Block(nnx.Module):
    def __init__(self, width: int, *, dtype: Any, rngs: nnx.Rngs) -> None:
        self.depthwise = nnx.Conv(
            width, width, (7, 7), feature_group_count=width, dtype=dtype, rngs=rngs
        )
        self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.expand = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.project = nnx.Linear(4 * width, width, dtype=dtype, rngs=rngs)
        # The published 1e-6 would hide the branch's errors.
        self.scale = nnx.Param(jnp.full(width, 0.5, jnp.float32))
        self.drop_path = nnx.Dropout(0.1, broadcast_dims=(1, 2, 3), rngs=rngs)

    def __call__(self, x: Array) -> Array:
        y = self.project(nnx.gelu(self.expand(self.norm(self.depthwise(x))), approximate=False))
        return x + self.drop_path(y * self.scale[...].astype(y.dtype))


class ConvNeXt(nnx.Module):
    def __init__(
        self, depths: Sequence[int], widths: Sequence[int], classes: int, **common: Any
    ) -> None:
        layers: list[Any] = [
            nnx.Conv(3, widths[0], (4, 4), strides=4, **common),
            nnx.LayerNorm(widths[0], **common),
        ]
        for i, (depth, width) in enumerate(zip(depths, widths)):
            if i > 0:
                layers += [
                    nnx.LayerNorm(widths[i - 1], **common),
                    nnx.Conv(widths[i - 1], width, (2, 2), strides=2, **common),
                ]
            layers += [Block(width, **common) for _ in range(depth)]
        self.features = nnx.Sequential(*layers)
        self.norm = nnx.LayerNorm(widths[-1], **common)
        self.head = nnx.Linear(widths[-1], classes, **common)

    def __call__(self, x: Array) -> Array:
        return self.head(self.norm(self.features(x).mean((1, 2))))


def workload(tiny: bool, dtype: Any) -> Workload:
    batch, size, classes = (4, 32, 10) if tiny else (64, 224, 1000)
    depths, widths = ((1, 1), (8, 16)) if tiny else ((2, 2, 6, 2), (96, 192, 384, 768))

    def build(key: Array | int) -> ConvNeXt:
        return ConvNeXt(depths, widths, classes, dtype=dtype, rngs=nnx.Rngs(key))

    graphdef = nnx.split(nnx.eval_shape(lambda: build(0)), nnx.Param, ...)[0]

    def init(key: Array) -> Any:
        return nnx.state(build(key), nnx.Param, ...)

    def loss(params: Any, state: Any, batch: tuple[Array, Array]) -> tuple[Array, Any]:
        images, labels = batch
        model = nnx.merge(graphdef, params, state, copy=True)
        value = cross_entropy(model(images).astype(jnp.float32), labels)
        return value, nnx.state(model, nnx.Not(nnx.Param))

    return Workload(init, labelled_images(batch, size, classes), loss)
