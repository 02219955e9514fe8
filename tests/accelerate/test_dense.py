"""Which dense layers become 1x1 convolutions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.nn import gelu

from ..support.cases import normal
from ..support.norms import assert_same, conv
from .test_steps import steps

pytestmark = pytest.mark.usefixtures("gpu_lowering")

# Every axis is as long as the others, so a product along a wrong one gives a wrong number.
X, W = normal(0, 4, 4, 4, 4), normal(1, 3, 3, 4, 4, scale=0.2)
MATRIX, BIAS = normal(2, 4, 4, scale=0.5), normal(3, 4)


def for_each_pixel(y, m, b):
    """As an Equinox model applies a Linear."""
    one = jax.vmap(lambda pixel: gelu(m @ pixel + b), 1, 1)
    return jax.vmap(lambda image: one(image.reshape(4, 16)))(y.transpose(0, 3, 1, 2))


def in_flax(y, m, b):
    return gelu(nn.Dense(4).apply({"params": {"kernel": m, "bias": b}}, y), approximate=False)


def after_a_layer_norm(y, m, b):
    """Over four channels, a variance may cancel to less than a usual epsilon."""
    return gelu(jax.nn.standardize(y, epsilon=0.1) @ m + b) @ m


AFTER = {
    "flax": (in_flax, ", bias gelu_exact"),
    "after_a_layer_norm": (after_a_layer_norm, ", bias gelu"),
    "transposed_weights": (lambda y, m, b: y + gelu(jnp.inner(y, m)) * b, ", gelu scale residual"),
    "for_each_pixel": (for_each_pixel, ", bias gelu"),
    "no_activation": (lambda y, m, b: y @ m + b, ""),
    "along_space": (lambda y, m, b: gelu(y.swapaxes(2, 3) @ m), ""),
    "classifier": (lambda y, m, b: gelu(y.mean((1, 2)) @ m + b), ""),
}


@pytest.mark.parametrize("name", AFTER)
def test_dense_layers(name):
    after, expected = AFTER[name]

    def fn(x, w, m, b):
        return after(conv(x, w), m, b)

    assert steps(fn, X, W, MATRIX, BIAS) == expected
    assert_same(fn, X, W, MATRIX, BIAS)
