"""A convolution or a norm of concatenated channels runs on each part."""

import json
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..support.blocks import as_block
from ..support.cases import Case, as_if_large, as_if_parts_were_large, assert_trees_close, normal
from ..support.norms import (
    assert_as_accurate_as_lax,
    assert_same,
    conv,
    normalised,
    passes,
    problems_of,
    with_gradients,
)
from ..support.platforms import cuda_text, problems_in

pytestmark = pytest.mark.usefixtures("gpu_lowering")

A, B, W = normal(0, 2, 4, 5, 8), normal(1, 2, 4, 5, 16), normal(2, 3, 3, 24, 8, scale=0.1)


@pytest.fixture
def any_size():
    with as_if_parts_were_large(), as_if_large():
        yield


def joined(a, b, w):
    return conv(jnp.concatenate([a, b], -1), w)


def like_equinox(a, b, w):
    def one(a, b):
        x = jnp.concatenate([a, b])[None]
        return lax.conv(x, w.transpose(3, 2, 0, 1), (1, 1), "SAME")[0]

    return jax.vmap(one)(a.transpose(0, 3, 1, 2), b.transpose(0, 3, 1, 2))


def reflected(a, b, w):
    x = jnp.pad(jnp.concatenate([a, b], -1), [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
    return lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))


def also_returned(a, b, w):
    x = jnp.concatenate([a, b], -1)
    return conv(x, w), x


# With the channels of the parts that the layer takes.
SPELLINGS = {
    "plain": (joined, (8, 16)),
    "activated": (lambda *x: jax.nn.silu(joined(*x) + W[0, 0, 0]), (8, 16)),
    "residual": (lambda a, b, w: jax.nn.relu(joined(a, b, w) + a), (8, 16)),
    "normalised": (lambda *x: normalised(joined(*x), (0, 1, 2)), (8, 16)),
    "three": (lambda a, b, w: conv(jnp.concatenate([a, b[..., :8], a], 3), w), (8, 8, 8)),
    "channel_first": (like_equinox, (8, 16)),
    "reflected": (reflected, (8, 16)),
    "transposed": (
        lambda a, b, w: lax.conv_transpose(jnp.concatenate([a, b], -1), w, (2, 2), "SAME"),
        (8, 16),
    ),
    "along_the_rows": (lambda a, b, w: conv(jnp.concatenate([a, -a], 1), w[:, :, :8]), ()),
    "unaligned": (lambda a, b, w: joined(a[..., :7], b, w[:, :, :23]), ()),
    "also_returned": (also_returned, ()),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(any_size, name):
    fn, parts = SPELLINGS[name]
    assert [problem.parts for problem in problems_of(fn, A, B, W)] == [parts]
    assert_same(fn, A, B, W)


TRANSFORMATIONS = {
    "vmap": lambda fn: jax.vmap(lambda scale: fn(A * scale, B, W)),
    "ensemble": lambda fn: jax.vmap(lambda scale: fn(A, B, W * scale)),
    "jvp": lambda fn: lambda s: jax.jvp(fn, (A, B, W), (A * s[0], B, W * s[1]))[1],
    "second": lambda fn: jax.grad(lambda s: jnp.sum(fn(A * s[0], B, W * s[1]) ** 2)),
}


def assert_transforms_alike(transformation, fn):
    found, expected = (
        jax.jit(with_gradients(transformation(f)))(np.float32([0.5, 2]))
        for f in (jcc.accelerate(fn), fn)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), found, expected)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(any_size, name):
    assert_transforms_alike(TRANSFORMATIONS[name], lambda *inputs: jnp.tanh(joined(*inputs)))


def test_the_rounded_partial_sum_keeps_the_error_within_twice_lax(any_size):
    inputs = A.astype(jnp.bfloat16), B.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    assert problems_of(joined, *inputs)[0].parts
    assert_as_accurate_as_lax(joined, *inputs)


def test_xla_writes_neither_the_input_nor_its_gradient(any_size):
    step = jax.jit(with_gradients(jcc.accelerate(lambda *x: jax.nn.relu(joined(*x)))))
    assert not re.findall(r"2,4,5,24\]", step.lower(A, B, W).compile().as_text())


def group_norm(x):
    """Of 24 channels, so a group lies in both parts."""
    z = normalised(x.reshape(*x.shape[:-1], 4, 6), (1, 2, 4)).reshape(x.shape)
    return jax.nn.silu((z * W[0, 0, :, 0] + W[0, 1, :, 0]).astype(x.dtype))


def up_block(a, b, w):
    x = jnp.concatenate([conv(a, w[:, :, :8]), b], -1)
    return conv(group_norm(x), w) + conv(x, w[:1, :1])


def channel_first_norm(a, b, w):
    x = jnp.concatenate([a.transpose(0, 3, 1, 2), b.transpose(0, 3, 1, 2)], 1)
    return lax.conv(normalised(x, (0, 2, 3), True), w.transpose(3, 2, 0, 1), (1, 1), "SAME")


def also_pooled(a, b, w):
    x = jnp.concatenate([a, b], -1)
    return conv(group_norm(x), w), x.max((1, 2))


def dense_block(a, b, w, depth):
    x = conv(a, w[:, :, :8])
    for _ in range(depth):
        new = conv(normalised(x, (0, 1, 2)), jnp.tile(w[:, :, :8], (x.shape[-1] // 8, 1)))
        x = jnp.concatenate([x, new], -1)
    return new


# With the parts of each layer, and the passes.
NORMS = {
    "up_block": (
        up_block,
        [(), (8, 16), (8, 16)],
        "moments, sum(square), add scale add silu, add scale add silu",
    ),
    "channel_first": (
        channel_first_norm,
        [(8, 16)],
        "sum(), sum(), sum(add square), sum(add square), add scale, add scale",
    ),
    "written_anyway": (also_pooled, [()], "sum(square), add scale add silu"),
    # Its fourth and fifth norms have too many parts.
    "dense": (
        partial(dense_block, depth=5),
        [(), (), (8, 8), (8, 8, 8), (), ()],
        ", ".join(kind for n in (1, 2, 3) for kind in ["moments"] * n + ["add scale"] * n),
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(any_size, name):
    fn, parts, expected = NORMS[name]
    assert [problem.parts for problem in problems_of(fn, A, B, W)] == parts
    assert passes(fn, A, B, W) == expected
    assert_same(fn, A, B, W)


def test_a_small_norm_takes_the_whole_concatenation():
    assert passes(up_block, A, B, W) == "sum(square), add scale add silu"


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_of_a_norm(any_size, name):
    assert_transforms_alike(TRANSFORMATIONS[name], up_block)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("data"), P(None, "data")], ids=["batch", "rows"])
def test_a_norm_on_a_mesh(any_size, cpu_custom_calls, kind, spec):
    def loss(a, b):
        return jnp.sum(up_block(a, b, W) ** 2)

    mesh = Mesh(jax.devices("cpu")[:2], "data", axis_types=kind)
    inputs = jax.device_put((A, B), NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(jcc.accelerate(loss), (0, 1)))(*inputs)
    assert_trees_close(found, jax.jit(jax.grad(loss, (0, 1)))(A, B))


def test_xla_writes_no_concatenation_for_a_norm_and_its_shortcut(any_size):
    step = jax.jit(with_gradients(jcc.accelerate(up_block)))
    assert not re.findall(r"2,4,5,24\]", step.lower(A, B, W).compile().as_text())


@pytest.mark.ampere
def test_a_u_net_runs_its_large_bfloat16_layers_in_parts():
    def channels_of_calls(side, dtype):
        x = jax.ShapeDtypeStruct((16, side, side, 64), dtype)
        w = jax.ShapeDtypeStruct((3, 3, 128, 64), "float32")
        text = cuda_text(jcc.accelerate(joined), x, x, w)
        return {json.loads(problem)["channels"] for problem in problems_in(text)}

    assert channels_of_calls(128, "bfloat16") == {64}
    assert channels_of_calls(16, "bfloat16") == channels_of_calls(128, "float16") == {128}


LAYER = Case((2, 6, 7, 24), (3, 3), 16, dtype="bfloat16", parts=(16, 8))
LAYERS = {
    "saved_first": as_block(LAYER, scale="channel", activation="gelu"),
    "saved_second": LAYER.but(activation="silu", layout=("NC01", "OI01", "NC01")),
    "wide": as_block(LAYER, input_activation="elu", residual="after", wide=("w", "y")),
    "transposed": LAYER.but(transposed=True, strides=2, dtype="float32"),
    "grouped": LAYER.but(groups=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_tuple_of_arrays(any_size, name):
    LAYERS[name].check()


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ((), ValueError, "empty tuple"),
        ((A, B[:1]), ValueError, "differ only in their channels"),
        ((A, B[0]), ValueError, "differ only in their channels"),
        ((A, None), TypeError, r"x\[1\] must be an array"),
        ((A, A), ValueError, "16"),
    ],
)
def test_bad_tuples(x, error, message):
    with pytest.raises(error, match=message):
        jcc.conv(x, W)
