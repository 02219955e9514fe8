"""The arguments for blocks written by hand: a norm's two halves, and upsampling."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..support.cases import assert_trees_close, normal
from ..support.norms import block_inputs, with_gradients

pytestmark = pytest.mark.usefixtures("backend", "exact")

X, W, SCALE, SHIFT = block_inputs((3, 4, 5, 4))
LAST, FIRST = ("NHWC", "HWIO", "NHWC"), ("NCHW", "HWIO", "NCHW")


@pytest.fixture
def exact():
    with jax.default_matmul_precision("highest"):
        yield


def assert_same(ours, theirs, *args):
    assert_trees_close(*(jax.jit(with_gradients(fn))(*args) for fn in (ours, theirs)))


@pytest.mark.parametrize(
    ("per_sample", "activation", "implementation"),
    [(False, jax.nn.relu, None), (True, jax.nn.silu, None), (True, jnp.sin, "xla")],
)
def test_a_norm_in_two_halves(per_sample, activation, implementation):
    scale = jnp.outer(SHIFT[:3], SCALE) if per_sample else SCALE
    axes = (1, 2) if per_sample else (0, 1, 2)

    def ours(x, w, scale, shift):
        y, mean, variance = jcc.conv_moments(
            x.transpose(0, 3, 1, 2),
            w,
            per_sample=per_sample,
            input_scale=scale,
            input_shift=shift,
            input_activation=activation,
            dimension_numbers=FIRST,
            implementation=implementation,
        )
        return y.transpose(0, 2, 3, 1), mean, variance

    def theirs(x, w, scale, shift):
        x = activation(x * scale.reshape(-1, 1, 1, 4) + shift)
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=LAST)
        return y, y.mean(axes), y.var(axes)

    assert_same(ours, theirs, X, W, scale, SHIFT)


@pytest.mark.parametrize(
    ("shape", "blocks", "keywords"),
    [
        ((3, 4, 5, 4), (2, 2), {}),
        ((3, 4, 5, 4), (2, 3), {"padding": "VALID", "activation": jnp.sin}),
        ((3, 4, 5, 4), (3, 1), {"activation": "relu"}),
        ((3, 4, 5, 4), (2, 2), {"strides": 2, "groups": 2}),
        ((3, 4, 5, 4), (2, 1), {"upsample": 2, "activation": ("prelu", 0.3)}),
        ((3, 4, 5, 4), (2, 2), {"padding_mode": "circular", "input_activation": "silu"}),
        ((2, 7, 4), (4,), {}),
        ((1, 2, 3, 2, 4), (2, 2, 3), {"activation": "tanh"}),
    ],
)
def test_depth_to_space(shape, blocks, keywords):
    def ours(x, w, bias, residual):
        late = {"residual": residual, "residual_after_activation": True}
        return jcc.conv(x, w, bias, depth_to_space=blocks, **late, **keywords)

    def theirs(x, w, bias, residual):
        y = jcc.conv(x, w, bias, **keywords, implementation="xla")
        y = y.reshape(*y.shape[:-1], *blocks, -1)
        for axis in range(1, len(blocks) + 1):
            y = lax.collapse(jnp.moveaxis(y, len(blocks) + 1, axis + 1), axis, axis + 2)
        return y + residual

    x, bias = normal(0, *shape), normal(1, 24)
    w = normal(2, *[3] * len(blocks), 4 // keywords.get("groups", 1), 24, scale=0.3)
    assert_same(ours, theirs, x, w, bias, normal(3, *jax.eval_shape(theirs, x, w, bias, 0).shape))


def test_depth_to_space_in_another_layout():
    last = jcc.conv(X, W, SHIFT, depth_to_space=2)
    first = jcc.conv(X.transpose(0, 3, 1, 2), W, SHIFT, depth_to_space=2, dimension_numbers=FIRST)
    assert_trees_close(first.transpose(0, 2, 3, 1), last)


@pytest.mark.parametrize(
    ("gate", "functions", "keywords"),
    [
        (("Tanh", jax.nn.sigmoid), (jnp.tanh, jax.nn.sigmoid), {}),
        ([None, None], (jnp.positive, jnp.positive), {"groups": 2}),
        ((jnp.sin, None), (jnp.sin, jnp.positive), {}),
        ((None, ("prelu", 0.5)), (jnp.positive, lambda z: jnp.maximum(z, z / 2)), {}),
        (("relu", "sigmoid"), (jax.nn.relu, jax.nn.sigmoid), {"activation": "tanh"}),
        (("relu", "sigmoid"), (jax.nn.relu, jax.nn.sigmoid), {"activation": jnp.cos}),
        (("relu", "sigmoid"), (jax.nn.relu, jax.nn.sigmoid), {"depth_to_space": 2}),
        (("relu", "sigmoid"), (jax.nn.relu, jax.nn.sigmoid), {"upsample": 2}),
        (("relu", "sigmoid"), (jax.nn.relu, jax.nn.sigmoid), {"dimension_numbers": FIRST}),
    ],
)
def test_a_gate(gate, functions, keywords):
    def theirs(x, w, bias):
        y = jcc.conv(x, w, bias, **keywords, implementation="xla")
        first, second = jnp.split(y, 2, 1 if "dimension_numbers" in keywords else -1)
        return functions[0](first) * functions[1](second)

    w = normal(2, 3, 3, 4 // keywords.get("groups", 1), 24, scale=0.3)
    inputs = normal(0, 2, 4, 5, 4), w, normal(1, 24)
    assert_same(lambda *inputs: jcc.conv(*inputs, gate=gate, **keywords), theirs, *inputs)


def test_the_variance_survives_a_large_mean():
    y, mean, variance = jcc.conv_moments(X, W, 1000 + SHIFT)
    with jax.enable_x64():
        exact = y.astype(jnp.float64)
        assert_trees_close((mean, variance), (exact.mean((0, 1, 2)), exact.var((0, 1, 2))))


def test_moments_of_16_bit_data_are_float32():
    results = jax.eval_shape(lambda: jcc.conv_moments(X, W, dtype="bfloat16", input_shift=SHIFT))
    assert [result.dtype.name for result in results] == ["bfloat16", "float32", "float32"]


def test_a_transposed_convolution_takes_the_input_steps():
    assert_same(
        lambda x, a: jcc.conv_transpose(x, W, strides=2, input_scale=a),
        lambda x, a: lax.conv_transpose(x * a, W, (2, 2), "SAME"),
        X,
        SCALE,
    )


@pytest.mark.parametrize(
    ("upsample", "window", "padding", "strides", "groups"),
    [
        ((2, 2), (3, 3), "SAME", 1, 1),
        ((3, 1), (2, 4), ((4, -1), (0, 2)), 1, 2),
        ((2, 3), (1, 1), "VALID", 1, 4),
        ((2, 2), (3, 3), "SAME", 2, 1),
    ],
)
def test_upsampling(upsample, window, padding, strides, groups):
    def ours(x, w, bias):
        keywords = {"padding": padding, "strides": strides, "groups": groups}
        return jcc.conv(x, w, bias, upsample=upsample, input_activation="sigmoid", **keywords)

    def theirs(x, w, bias):
        large = jax.nn.sigmoid(x).repeat(upsample[0], 1).repeat(upsample[1], 2)
        return bias + lax.conv_general_dilated(
            large, w, (strides,) * 2, padding, dimension_numbers=LAST, feature_group_count=groups
        )

    assert_same(ours, theirs, X, normal(1, *window, 4 // groups, 4), SHIFT)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (
            {"input_scale": SCALE[:3]},
            ValueError,
            "input_scale must have shape (4,), one for each in",
        ),
        ({"input_shift": 1j * SHIFT}, TypeError, "must be real, since x is float32"),
        ({"upsample": 0}, ValueError, "upsample"),
        ({"upsample": (2, 2, 2)}, ValueError, "upsample"),
        ({"depth_to_space": 3}, ValueError, "needs a multiple of 9 features, but w has 4"),
        ({"depth_to_space": (2, 0)}, ValueError, "depth_to_space"),
        ({"depth_to_space": 2, "residual": X}, ValueError, "the result's shape (3, 8, 10, 1)"),
        ({"gate": "glu"}, TypeError, "(None, 'sigmoid') for a GLU"),
        ({"gate": ("tanh", "gate")}, ValueError, "gate[1] must be one of"),
        ({"gate": (None, None), "depth_to_space": 2}, ValueError, "even number of output channels"),
        ({"per_sample": "yes"}, TypeError, "per_sample"),
        ({"bias": 1j * SHIFT}, TypeError, "needs a real floating-point result"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jcc.conv_moments(X, W, **keywords)
