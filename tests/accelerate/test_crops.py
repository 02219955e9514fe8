"""A slice of a convolution's result becomes less padding, so the steps after it still fuse."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import relu, silu
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..support.cases import assert_trees_close, normal
from ..support.norms import assert_same, normalised, passes, problems_of

pytestmark = pytest.mark.usefixtures("gpu_lowering")

X, W = normal(0, 2, 8, 6, 4), normal(1, 3, 3, 4, 4, scale=0.2)
BIAS = normal(2, 4)


def conv(x, w, strides=(1, 1), padding=((2, 2), (2, 2)), **keywords):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers, **keywords)


def wrapped(x, w):
    return conv(jnp.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)], "wrap"), w, padding="VALID")


def upsampled(x, w):
    return conv(x.repeat(2, 1).repeat(2, 2), w)


# With the spatial sizes of the layer's result, and its steps.
CROPS = {
    "causal": (lambda x, w: silu((conv(x, w) + BIAS)[:, :8, :6]) + x, (8, 6), "add silu add"),
    "after_its_steps": (lambda x, w: relu(conv(x, w) * BIAS)[:, 1:-2], (7, 8), "scale relu"),
    "twice": (lambda x, w: relu(conv(x, w)[:, 2:][:, :, :-1]), (8, 7), "relu"),
    "turned": (lambda x, w: relu(conv(x, w).transpose(3, 2, 0, 1)[:, 1:]), (10, 7), "relu"),
    "strided": (lambda x, w: relu(conv(x, w, (2, 2))[:, 1:, :-1]), (4, 3), "relu"),
    "transposed": (lambda x, w: relu(conv(x, w, lhs_dilation=(2, 2))[:, 1:-1]), (15, 13), "relu"),
    "wrapped": (lambda x, w: relu(wrapped(x, w)[:, 2:-2, :-1]), (6, 7), "relu"),
    "to_one_row": (lambda x, w: relu(conv(x[:, :1], w)[:, 1:2]), (1, 8), "relu"),
    "beyond_the_padding": (lambda x, w: relu(conv(x, w)[:, 3:]), (10, 8), ""),
    "with_a_step": (lambda x, w: relu(conv(x, w)[:, 1::2]), (10, 8), ""),
    "of_channels": (lambda x, w: relu(conv(x, w)[:, 1:, :, 1:]), (10, 8), ""),
    "of_flat_pixels": (lambda x, w: relu(conv(x, w).reshape(2, -1, 4)[:, 1:]), (10, 8), ""),
    "to_nothing": (lambda x, w: (conv(x[:, :1], w)[:, 1:1], x), (3, 8), ""),
    "read_twice": (lambda x, w: (relu((y := conv(x, w))[:, 1:]), y), (10, 8), ""),
    "after_a_residual": (lambda x, w: (conv(x, w, padding="SAME") + x)[:, 1:], (8, 6), "add"),
    "upsampled": (lambda x, w: relu(upsampled(x, w)[:, 1:]), (18, 14), ""),
}


@pytest.mark.parametrize("name", CROPS)
def test_spellings(name):
    fn, sizes, steps = CROPS[name]
    (problem,) = problems_of(fn, X, W)
    assert problem.result_shape[2:-1] == sizes
    assert " ".join(step.kind for step in problem.epilogue) == steps
    assert_same(fn, X, W)


def test_a_causal_depthwise_layer_of_equinox():
    layer = eqx.nn.Conv1d(8, 8, 4, padding=3, groups=8, key=jax.random.key(0))

    def fn(x):
        return jax.vmap(lambda x: silu(layer(x.T)[:, : len(x)].T))(x)

    x = normal(0, 2, 16, 8)
    (problem,) = problems_of(fn, x)
    assert [step.kind for step in problem.epilogue] == ["add", "silu"]
    assert_same(fn, x)


def test_the_layer_still_gives_its_moments():
    def fn(x, w):
        return normalised(conv(x, w).transpose(0, 3, 1, 2)[:, :, 1:-1, 2:], (2, 3))

    assert passes(fn, X, W) == "moments, add scale"
    assert_same(fn, X, W)


@pytest.mark.usefixtures("cpu_custom_calls")
def test_on_explicit_axes():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    fn, x = CROPS["causal"][0], jax.device_put(X, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        found = jax.jit(jcc.accelerate(fn))(x, W)
    assert found.sharding.spec == P("data", None, None, None)
    assert_trees_close(found, fn(X, W))
