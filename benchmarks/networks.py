"""Networks written with stock Flax and Equinox layers: float32 parameters, bfloat16 arithmetic."""

from collections.abc import Sequence
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

HALF = jnp.bfloat16
Conv = partial(nn.Conv, dtype=HALF)
ConvTranspose = partial(nn.ConvTranspose, dtype=HALF)
Dense = partial(nn.Dense, dtype=HALF)
LayerNorm = partial(nn.LayerNorm, dtype=HALF)
BatchNorm = partial(nn.BatchNorm, use_running_average=False, dtype=HALF)


def _conv_norm(x: Array, features: int, window: int, stride: int = 1, groups: int = 1) -> Array:
    conv = Conv(features, (window, window), stride, feature_group_count=groups, use_bias=False)
    return BatchNorm()(conv(x))


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        def block(x: Array, width: int) -> Array:
            return nn.relu(Conv(width, (3, 3))(nn.relu(Conv(width, (3, 3))(x))))

        skips = []
        for width in (32, 64):
            skips.append(block(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = block(x, 128)
        for skip in reversed(skips):
            x = ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return nn.sigmoid(Conv(1, (1, 1))(x))


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.max_pool(nn.relu(_conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for width in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = width // x.shape[-1]
            y = _conv_norm(nn.relu(_conv_norm(x, width, 3, stride)), width, 3)
            x = nn.relu(y + (x if stride == 1 else _conv_norm(x, width, 1, stride)))
        return Dense(1000)(x.mean((1, 2)))


class ConvNeXt(nn.Module):
    """The femto size."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width, depth, patch in ((48, 2, 4), (96, 2, 2), (192, 6, 2), (384, 2, 2)):
            x = LayerNorm()(Conv(width, (patch, patch), patch)(x))
            for _ in range(depth):
                y = LayerNorm()(Conv(width, (7, 7), feature_group_count=width)(x))
                x += Dense(width)(nn.gelu(Dense(4 * width)(y)))
        return Dense(1000)(LayerNorm()(x.mean((1, 2))))


class EfficientNet(nn.Module):
    """The first three stages of B0, which take most of its time."""

    # Expansion, window, stride and width.
    blocks: Sequence[tuple[int, int, int, int]] = (
        (1, 3, 1, 16),
        (6, 3, 2, 24),
        (6, 3, 1, 24),
        (6, 5, 2, 40),
        (6, 5, 1, 40),
    )

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.silu(_conv_norm(x, 32, 3, 2))
        for expansion, window, stride, width in self.blocks:
            inner = expansion * x.shape[-1]
            y = x if expansion == 1 else nn.silu(_conv_norm(x, inner, 1))
            y = nn.silu(_conv_norm(y, inner, window, stride, inner))
            gate = nn.silu(Dense(x.shape[-1] // 4)(y.mean((1, 2), keepdims=True)))
            y = _conv_norm(y * nn.sigmoid(Dense(inner)(gate)), width, 1)
            x = x + y if x.shape == y.shape else y
        return Dense(1000)(x.mean((1, 2)))


class Generator(nn.Module):
    @nn.compact
    def __call__(self, z: Array) -> Array:
        x = nn.relu(Dense(8 * 8 * 256)(z)).reshape(-1, 8, 8, 256)
        for width in (128, 64):
            x = nn.relu(ConvTranspose(width, (4, 4), (2, 2))(x))
        return nn.tanh(ConvTranspose(3, (4, 4), (2, 2))(x))


class Critic(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in (64, 128, 256):
            x = nn.leaky_relu(Conv(width, (4, 4), 2)(x), 0.2)
        return Dense(1)(x.reshape(len(x), -1)).astype(jnp.float32)


class WaveNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x, skips = Conv(64, (2,), padding="CAUSAL")(x), []
        for dilation in (1, 4, 16, 64, 256):
            gate = partial(Conv, 64, (2,), padding="CAUSAL", kernel_dilation=dilation)
            skips.append(Conv(64, (1,))(nn.tanh(gate()(x)) * nn.sigmoid(gate()(x))))
            x += skips[-1]
        return Conv(64, (1,))(nn.relu(sum(skips[1:], skips[0])))


class MambaBlock(nn.Module):
    """The projections, causal depthwise convolution and gate, with a decaying linear scan."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inner = 2 * x.shape[-1]
        u, gate = jnp.split(Dense(2 * inner)(LayerNorm()(x)), 2, -1)
        u = nn.silu(Conv(inner, (4,), padding="CAUSAL", feature_group_count=inner)(u))
        decay = nn.sigmoid(Dense(inner)(Dense(64)(u)))
        _, state = jax.lax.associative_scan(
            lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, (1 - decay) * u), axis=1
        )
        return x + Dense(x.shape[-1])(state * nn.silu(gate))


class SmallClassifier(eqx.Module):
    """For one channel-first sample, as Equinox has it."""

    convolutions: list[eqx.nn.Conv2d]
    head: eqx.nn.Linear

    def __init__(self, key: Array) -> None:
        sizes = ((3, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1))
        self.convolutions = [eqx.nn.Conv2d(*size[:2], 3, size[2], 1, key=key) for size in sizes]
        self.head = eqx.nn.Linear(128, 10, key=key)

    def __call__(self, x: Array) -> Array:
        half = jax.tree.map(lambda leaf: leaf.astype(HALF), self)
        for convolution in half.convolutions:
            x = jax.nn.tanh(convolution(x))
        return half.head(x.mean((1, 2)))
