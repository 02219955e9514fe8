"""Upsampling and inserted zeros before a convolution: the large input is never made."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import silu

import jax_cudnn_conv as jcc

from ..support.cases import assert_close, normal
from ..support.norms import assert_same, conv, normalised, problems_of
from ..support.platforms import cuda_text

pytestmark = pytest.mark.usefixtures("gpu_lowering")

X, W = normal(0, 2, 4, 4, 4), normal(1, 3, 3, 4, 4, scale=0.3)
HALVES = np.arange(8) // 2


def resized(x, *factors, method="nearest"):
    return jax.image.resize(x, np.multiply(x.shape, (1, *factors, 1)).tolist(), method)


def broadcast(x):
    n, h, w, c = x.shape
    return jnp.broadcast_to(x[:, :, None, :, None], (n, h, 2, w, 2, c)).reshape(n, 2 * h, 2 * w, c)


def channel_first(x):
    return jax.vmap(lambda one: one.repeat(2, 1).repeat(2, 2))(x.transpose(0, 3, 1, 2)).transpose(
        0, 2, 3, 1
    )


# What comes before the convolution, and the strides of the transposed one that it becomes.
BEFORE = {
    "resize": (lambda x: resized(x, 2, 2), (2, 2)),
    "resize_one_axis": (lambda x: resized(x, 1, 3), (1, 3)),
    "twice": (lambda x: resized(x.repeat(2, 1), 2, 2), (4, 2)),
    "repeat": (lambda x: x.repeat(3, 1).repeat(2, 2), (3, 2)),
    "broadcast": (broadcast, (2, 2)),
    "indexed": (lambda x: x[:, jnp.arange(8) // 2], (2, 1)),
    "indexed_in_numpy": (lambda x: x[:, HALVES][:, :, HALVES], (2, 2)),
    "indexed_by_a_list": (lambda x: x[:, :, HALVES.tolist()], (1, 2)),
    "indexed_by_a_grid": (lambda x: x[:, HALVES[:, None], HALVES], (2, 2)),
    "taken_in_a_jit": (jax.jit(lambda x: jnp.take(x, HALVES, 1)), (2, 1)),
    "tile": (lambda x: jnp.tile(x[:, :, None, :, None], (2, 1, 3, 1)).reshape(2, 8, 12, 4), (2, 3)),
    "tile_of_channels": (lambda x: jnp.tile(x, 2).reshape(2, 4, 8, 4), (1, 2)),
    "kron": (lambda x: jnp.kron(x, jnp.ones((1, 2, 3, 1))), (2, 3)),
    "stacked": (lambda x: jnp.stack([x, x], 2).reshape(2, 8, 4, 4), (2, 1)),
    "concatenated": (lambda x: jnp.concatenate([x] * 3, 3).reshape(2, 4, 12, 4), (1, 3)),
    "channel_first": (channel_first, (2, 2)),
    "then_padded": (lambda x: jnp.pad(broadcast(x), [(0, 0), (0, 3), (1, 0), (0, 0)]), (2, 2)),
    "after_an_activation": (lambda x: broadcast(silu(x)), (2, 2)),
    "after_a_norm": (lambda x: resized(silu(normalised(x, (1, 2))), 2, 2), (2, 2)),
    "interior_padding": (
        lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, 2, 1), (0, 0, 2), (0, 0, 0)]),
        (2, 3),
    ),
    "set_in_zeros": (lambda x: jnp.zeros((2, 8, 11, 4)).at[:, 1::2, ::3].set(x), (2, 3)),
    "set_by_numpy": (lambda x: jnp.zeros((2, 8, 4, 4)).at[:, np.arange(0, 8, 2)].set(x), (2, 1)),
    "tiled": (lambda x: jnp.tile(x, (1, 2, 2, 1)), None),
    "kron_with_twos": (lambda x: jnp.kron(x, jnp.full((1, 2, 2, 1), 2.0)), None),
    "stacked_with_another": (lambda x: jnp.stack([x, -x], 2).reshape(2, 8, 4, 4), None),
    "stacked_images": (lambda x: jnp.stack([x, x], 1).reshape(2, 8, 4, 4), None),
    "uneven_resize": (lambda x: jax.image.resize(x, (2, 6, 6, 4), "nearest"), None),
    "other_indices": (lambda x: x[:, (jnp.arange(8) + 1) // 2 - 1], None),
    "other_numpy_indices": (lambda x: x[:, HALVES[::-1]], None),
    "bilinear": (lambda x: resized(x, 2, 2, method="bilinear"), None),
    "repeated_channels": (lambda x: x[..., :2].repeat(2, 3), None),
    "set_in_ones": (lambda x: jnp.ones((2, 8, 4, 4)).at[:, ::2].set(x), None),
}


def strides_if_transposed(fn, *args):
    (problem,) = problems_of(fn, *args)
    return tuple(a.stride for a in problem.geometry.axes) if problem.op == "dgrad" else None


@pytest.mark.parametrize("name", BEFORE)
def test_spellings(name):
    before, strides = BEFORE[name]

    def fn(x, w):
        return jnp.tanh(conv(before(x), w))

    assert strides_if_transposed(fn, X, W) == strides
    assert_same(fn, X, W)


@pytest.mark.parametrize("shape", [(2, 5, 4), (1, 2, 3, 2, 4)])
def test_other_ranks(shape):
    factors = (2, 1, 3)[: len(shape) - 2]
    x, w = normal(0, *shape), normal(1, *(2, 3, 1)[: len(factors)], 4, 4)

    def fn(x, w):
        return conv(resized(x, *factors), w)

    assert strides_if_transposed(fn, x, w) == factors
    assert_same(fn, x, w)


def test_a_large_value_with_another_reader_is_still_made():
    def fn(x, w):
        large = resized(silu(x), 2, 2)
        return conv(large, w) * large

    assert strides_if_transposed(fn, X, W) == (2, 2)
    assert_same(fn, X, W)


def test_parts_of_dw_that_cancel_are_added_before_they_are_rounded():
    signs = np.float32([1, -1] * 4)[:, None, None]
    x = np.ones((8, 4, 4, 4), np.float32)
    dy = (64 * signs + np.round(normal(2, 8, 8, 8, 4))).astype(jnp.bfloat16)

    def fn(w):
        return conv(resized(x, 2, 2).astype(jnp.bfloat16), w)

    assert strides_if_transposed(fn, W) == (2, 2)
    (exact,) = jax.vjp(lambda w: conv(resized(x, 2, 2), w), W)[1](dy.astype(jnp.float32))
    assert_close(jax.vjp(jcc.accelerate(fn), W)[1](dy)[0], exact)


def transposed(x, w, strides=(1, 1)):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, strides, [(1, 2)] * 2, (2, 2), None, numbers)


# With how many reversals are left in the program.
REVERSED = {
    "window": (lambda x, w: transposed(x, jnp.flip(w, (0, 1))), 0),
    "among_views": (lambda x, w: transposed(x, jnp.flip(w.T, (2, 3)).transpose(2, 3, 0, 1)), 0),
    "flat_window": (lambda x, w: transposed(x, w.reshape(9, 4, 4)[::-1].reshape(w.shape)), 0),
    "one_axis": (lambda x, w: transposed(x, jnp.flip(w, 0)), 2),
    "channels_too": (lambda x, w: transposed(x, jnp.flip(w)), 2),
    "strided": (lambda x, w: transposed(x, jnp.flip(w, (0, 1)), (2, 1)), 1),
}


@pytest.mark.parametrize("name", REVERSED)
def test_a_transposed_layer_reverses_no_window_twice(name):
    fn, reversals = REVERSED[name]
    assert cuda_text(jcc.accelerate(fn), X, W).count("stablehlo.reverse") == reversals
    assert_same(fn, X, W)
