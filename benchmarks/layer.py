"""A benchmark layer: its sizes, its steps in JAX, and the least time that a GPU could take."""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_cudnn_conv as jcc

from .timing import Rates

Function = Callable[..., Any]
PASSES = ("fwd", "train")


def both_passes(layer: Function, *arrays: Array) -> tuple[Array, ...]:
    """Takes the layer's inputs and then dy, and gives y and then their gradients."""
    y, pullback = jax.vjp(layer, *arrays[:-1])
    # Without the barrier XLA merges the two passes, which no real network allows.
    y, dy = lax.optimization_barrier((y, arrays[-1]))
    return y, *pullback(dy)


@dataclass(frozen=True)
class Layer:
    name: str
    family: str
    x: Sequence[int]
    kernel: Sequence[int]
    features: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padding: Any = "SAME"
    dtype: str = "bfloat16"
    activation: str = "sigmoid"
    transpose: bool = False
    per_example: bool = False
    copies: int = 1  # Networks under one `vmap`, each with its own weights and data.
    channel_first: bool = False
    precision: str | None = None

    @property
    def specs(self) -> tuple[str, str, str]:
        axes = "DHW"[-len(self.kernel) :]
        data = f"NC{axes}" if self.channel_first else f"N{axes}C"
        return data, f"OI{axes}" if self.channel_first else f"{axes}IO", data

    def ours(self, x: Array, w: Array, bias: Array, residual: Array | None = None) -> Array:
        function: Function = jcc.conv_transpose if self.transpose else jcc.conv
        return function(
            x,
            w,
            bias,
            activation=self.activation,
            residual=residual,
            strides=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            dimension_numbers=self.specs,
            precision=self.precision,
        )

    def lax(self, x: Array, w: Array, bias: Array) -> Array:
        rank = len(self.kernel)
        arguments = (x, w, (self.stride,) * rank, self.padding)
        keywords: dict[str, Any] = {
            "rhs_dilation": (self.dilation,) * rank,
            "dimension_numbers": self.specs,
            "precision": self.precision,
        }
        if self.transpose:
            z = lax.conv_transpose(*arguments, **keywords)
        else:
            z = lax.conv_general_dilated(*arguments, feature_group_count=self.groups, **keywords)
        shift = bias.reshape(-1, *[1] * rank) if self.channel_first else bias
        return getattr(jax.nn, self.activation)(z + shift)

    def step(self, contender: str, which: str) -> Function:
        """A function of x, w, bias and dy: the forward pass, or it and the gradients."""
        layer = getattr(self, contender)
        if self.copies > 1:
            layer = jax.vmap(layer)
        if which == "fwd":
            return lambda x, w, bias, dy: (layer(x, w, bias),)

        def train(x: Array, w: Array, bias: Array, dy: Array) -> tuple[Array, ...]:
            if self.per_example:
                return both_passes(lambda w, bias: layer(x[None], w, bias)[0], w, bias, dy)
            return both_passes(layer, x, w, bias, dy)

        return jax.vmap(train, (0, None, None, 0)) if self.per_example else train

    def types(self) -> list[jax.ShapeDtypeStruct]:
        """Of x, w, bias and dy."""
        batch, *sizes, channels = self.x
        x, w = self.x, (*self.kernel, channels // self.groups, self.features)
        if self.channel_first:
            x, w = (batch, channels, *sizes), (w[-1], w[-2], *self.kernel)
        inputs = [jax.ShapeDtypeStruct(tuple(s), self.dtype) for s in (x, w, (self.features,))]
        types, lead = (
            [*inputs, jax.eval_shape(self.lax, *inputs)],
            [self.copies] * (self.copies > 1),
        )
        return [jax.ShapeDtypeStruct((*lead, *t.shape), self.dtype) for t in types]

    def inputs(self, noise: Array, seed: int) -> list[Array]:
        """Cut from one pool of random numbers, which spares a generator compiled for each shape."""
        fan_in = prod(self.kernel) * self.x[-1] // self.groups
        scales = (1, fan_in**-0.5, 0.5, 1)
        return [
            _cut(noise, 4099 * (4 * seed + i), scale, t.shape, t.dtype)
            for i, (t, scale) in enumerate(zip(self.types(), scales))
        ]

    @property
    def flops(self) -> int:
        """Of the forward pass."""
        x, w, _, y = (t.size for t in self.types())
        return 2 * w // self.copies * (x // self.x[-1] if self.transpose else y // self.features)

    @property
    def bytes(self) -> int:
        """Of x and y."""
        x, _, _, y = self.types()
        return (x.size + y.size) * x.dtype.itemsize

    def floor(self, rates: Rates, which: str) -> float:
        """Microseconds: for each pass, the longer of its arithmetic and its memory traffic."""
        x, w, _, y = (t.size for t in self.types())
        item = jnp.dtype(self.dtype).itemsize
        compute = self.flops / (rates.flops * 2 / item)
        seconds = max(compute, self.bytes / rates.bytes)
        if which == "train":
            moved = x + y + y * (self.activation != "identity")
            moved += self.x[0] * w if self.per_example else x
            seconds += max(compute * (1 if self.per_example else 2), moved * item / rates.bytes)
        return seconds * 1e6


@jax.jit(static_argnums=(3, 4))
def _cut(noise: Array, start: int, scale: float, shape: tuple[int, ...], dtype: Any) -> Array:
    positions = (start + jnp.arange(prod(shape), dtype=jnp.int32)) % len(noise)
    return (scale * noise[positions]).astype(dtype).reshape(shape)


def noise_pool() -> Array:
    return jax.random.normal(jax.random.key(0), (16_777_259,), jnp.float32)  # A prime length.


def reference_layers() -> list[Layer]:
    listed = tomllib.loads(Path(__file__).with_name("layers.toml").read_text())
    return [Layer(**fields) for fields in listed["layer"]]


def select(layers: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    known = {key for layer in layers for key in (layer.name, layer.family)}
    if unknown := sorted(set(names) - known):
        raise SystemExit(f"no layer or family is named {unknown}. Choose from {sorted(known)}.")
    return [layer for layer in layers if not names or {layer.name, layer.family} & set(names)]
