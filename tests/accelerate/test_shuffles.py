"""Depth-to-space after a convolution: the layer writes the large rows itself."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu, silu
from jax.sharding import AxisType

import jax_cudnn_conv as jcc

from ..support import calls
from ..support.cards import as_if_on
from ..support.cases import as_if_large, assert_trees_close, normal
from ..support.norms import (
    assert_as_accurate_as_lax,
    assert_same,
    conv,
    normalised,
    problems_of,
)
from ..support.platforms import cuda_text, problems_in
from ..support.rearranging import (
    TRANSFORMATIONS,
    assert_same_when_transformed,
    doubling_inputs,
    sharded_step,
    step,
)

pytestmark = pytest.mark.usefixtures("gpu_lowering")

X, W, B = normal(0, 2, 4, 4, 4), normal(1, 3, 3, 4, 16, scale=0.3), normal(2, 16)


def depth_to_space(z, rows=2, columns=2):
    n, h, w, _ = z.shape
    split = z.reshape(n, h, w, rows, columns, -1)
    return split.transpose(0, 1, 3, 2, 4, 5).reshape(n, rows * h, columns * w, -1)


def pixel_shuffle(z):
    """PyTorch's order of features, channel-first."""
    n, h, w, _ = z.shape
    split = z.transpose(0, 3, 1, 2).reshape(n, -1, 2, 2, h, w)
    return split.transpose(0, 1, 4, 2, 5, 3).reshape(n, -1, 2 * h, 2 * w)


def by_splitting(z):
    return jnp.stack(jnp.split(z, 2, -1), 2).reshape(2, 8, 4, 8)


# What follows the convolution and its bias, and the steps of the transposed layer that it becomes.
AFTER = {
    "depth_to_space": (lambda z, b: depth_to_space(z), "bias"),
    "pixel_shuffle": (lambda z, b: pixel_shuffle(z), "bias"),
    "columns_first": (
        lambda z, b: z.reshape(2, 4, 4, 2, 2, 4).transpose(0, 1, 4, 2, 3, 5).reshape(2, 8, 8, 4),
        "bias",
    ),
    "rows_only": (lambda z, b: depth_to_space(z, 2, 1), "bias"),
    "many_columns": (lambda z, b: depth_to_space(z, 2, 8), "bias"),
    "mapped": (lambda z, b: jax.vmap(lambda one: pixel_shuffle(one[None])[0])(z), "bias"),
    "activation_first": (lambda z, b: depth_to_space(silu(z)), "bias silu"),
    "activation_last": (lambda z, b: relu(pixel_shuffle(z) + b[:4, None, None]), "bias bias relu"),
    "one_slope": (lambda z, b: jax.nn.leaky_relu(depth_to_space(z), b[0]), "bias prelu"),
    "by_sample": (lambda z, b: pixel_shuffle(z + jnp.stack([b, -b])[:, None, None]), "bias bias"),
    "residual": (lambda z, b: pixel_shuffle(z + jnp.asarray(normal(3, *z.shape))), "bias residual"),
    "then_a_norm": (lambda z, b: silu(normalised(depth_to_space(z), (1, 2))), "bias"),
    "cropped_first": (lambda z, b: depth_to_space(z[:, 1:, :3]), "bias"),
    "slopes": (lambda z, b: jax.nn.leaky_relu(depth_to_space(z), b[:4]), None),
    "by_four": (lambda z, b: depth_to_space(z, 4, 4), None),
    "columns_only": (lambda z, b: depth_to_space(z, 1, 2), None),
    "whole_images": (lambda z, b: z.reshape(2, 4, 4, 2, 8).transpose(0, 3, 1, 2, 4), None),
    "also_returned": (lambda z, b: (depth_to_space(z), z), None),
    "split_and_stacked": (lambda z, b: by_splitting(z), None),
}


def steps_if_folded(fn, *args):
    (problem,) = problems_of(fn, *args)
    return " ".join(s.label for s in problem.epilogue) if problem.geometry.shuffles else None


@pytest.mark.parametrize("name", AFTER)
def test_spellings(name):
    after, steps = AFTER[name]

    def fn(x, w, b):
        return after(conv(x, w) + b, b)

    assert steps_if_folded(fn, X, W, B) == steps
    assert_same(fn, X, W, B)


@pytest.mark.parametrize(
    ("window", "padding", "mode"),
    [
        ((1, 1), 0, "constant"),
        ((2, 3), (3, 1), "constant"),
        ((3, 3), 1, "reflect"),
        ((5, 2), 0, "wrap"),
    ],
)
def test_windows_and_padding(window, padding, mode):
    def fn(x, w, b):
        x = jnp.pad(x, [(0, 0), *[np.broadcast_to(padding, 2)] * 2, (0, 0)], mode)
        z = lax.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 1), "VALID")
        return pixel_shuffle(z.transpose(0, 2, 3, 1) + b)

    args = normal(0, 2, 6, 5, 4), normal(1, *window, 4, 16), B
    assert steps_if_folded(fn, *args) == "bias"
    assert_same(fn, *args)


def block(x, w, b):
    return silu(depth_to_space(conv(x, w) + b.astype(x.dtype)))


wide_inputs = partial(doubling_inputs, (5, 9))


def wide_call(channels):
    with as_if_large():
        (text,) = problems_in(cuda_text(jcc.accelerate(block), *wide_inputs(channels)))
    return text


@pytest.mark.parametrize("channels", [32, 96])
def test_hoppers_kernels_write_the_rows_and_read_little_of_the_bias(channels):
    with as_if_on(90):
        inputs, outputs = calls.buffers(wide_call(channels))
    assert (inputs["operand0"][0], outputs["x"][0]) == ((20, channels), (2, 10, 9, channels))
    with as_if_large():
        assert_as_accurate_as_lax(block, *wide_inputs(channels))


def test_cudnn_gets_the_layer_as_it_was_written():
    with as_if_on(80):
        problem = json.loads(wide_call(96))
    sizes = sorted(problem[key] for key in ("channels", "features"))
    assert (problem["strides"], problem["window"], sizes) == ([1, 1], [3, 3], [96, 192])


@pytest.mark.parametrize("transformed", TRANSFORMATIONS)
def test_transformations(transformed):
    assert_same_when_transformed(transformed, block, *wide_inputs(32))


def written(x, w, b):
    return jcc.conv(x, w, b, activation="silu", depth_to_space=2)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    ("kind", "fn"), [(AxisType.Auto, jcc.accelerate(block)), (AxisType.Explicit, written)]
)
def test_sharded(cpu_custom_calls, kind, fn, axis):
    args = normal(0, 4, 8, 8, 4), W, B
    found = sharded_step(fn, args, kind, axis)
    assert_trees_close(found.results, step(block, *args))
    assert "all-gather" not in found.kinds
