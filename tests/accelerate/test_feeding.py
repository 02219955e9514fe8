"""A wide layer applies the norm before it as it loads, where no gradient needs its result."""

import json
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..support.cases import as_if_large, assert_trees_close, normal
from ..support.norms import assert_as_accurate_as_lax, compiled, conv, normalised, with_gradients
from ..support.platforms import cuda_text, problems_in
from .test_links import TRANSFORMATIONS

CHANNELS = 136  # Too many for hopper.cu.
X = (3 + normal(0, 2, 4, 6, CHANNELS)).astype(jnp.bfloat16)
W = normal(1, 3, 3, CHANNELS, CHANNELS, scale=0.03)


@pytest.fixture(autouse=True)
def large():
    with as_if_large(), jcc.options(autotune=False):
        yield


def normed(x, w, axes=(1, 2), activation=jax.nn.silu):
    return activation((normalised(x, axes) * (1 + w[0, 0, 0]) + w[0, 0, 1]).astype(x.dtype))


def block(x, w):
    return x + conv(normed(conv(normed(x, w), w), w), w)


def channel_first(x, w):
    def layer(sample):
        z = jax.nn.relu(normalised(sample, (1, 2)).astype(x.dtype))
        return lax.conv(z[None], w.astype(x.dtype).transpose(3, 2, 0, 1), (1, 1), "SAME")[0]

    return jax.vmap(layer)(x.transpose(0, 3, 1, 2))


def strided(x, w):
    numbers = ("NHWC", "HWIO", "NHWC")
    w, x = w.astype(x.dtype), normed(x, w)
    return lax.conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=numbers)


def public(x, w):
    keywords = {"input_scale": 1 + w[0, 0, :2], "input_shift": w[0, 1, 0], "dtype": x.dtype}
    return jcc.conv(x, w, input_activation="gelu", activation="relu", **keywords)


# With the steps of each call's prologue.
BLOCKS = {
    "block": (block, ["scale add silu"] * 2),
    "batch_norm": (lambda x, w: conv(normed(x, w, (0, 1, 2), lambda z: z), w), ["scale add"]),
    "channel_first": (channel_first, ["scale add relu"]),
    "public": (public, ["scale add gelu"]),
    "read_twice": (lambda x, w: conv(z := normed(x, w), w) * z, []),
    "its_own_residual": (lambda x, w: conv(z := normed(x, w), w) + z, []),
    "transposed": (lambda x, w: conv(normed(conv(x, w), w).swapaxes(1, 2), w), []),
    "two_activations": (lambda x, w: conv(jnp.tanh(normed(x, w)), w), []),
    "one_tap": (lambda x, w: conv(normed(x, w), w[:1, :1]), []),
    "strided": (strided, []),
}


def prologues_of(fn, *args):
    problems = map(json.loads, problems_in(cuda_text(fn, *args)))
    return [" ".join(step["kind"] for step in p["prologue"]) for p in problems if "prologue" in p]


def fast(name):
    return BLOCKS[name][0] if name == "public" else jcc.accelerate(BLOCKS[name][0])


@pytest.mark.hopper
@pytest.mark.parametrize("name", BLOCKS)
def test_which_layers_take_it(name):
    assert prologues_of(fast(name), X, W) == BLOCKS[name][1]


@pytest.mark.filterwarnings("ignore:.*no convolution")
@pytest.mark.parametrize("name", [name for name, (_, steps) in BLOCKS.items() if steps])
def test_values(gpu_lowering, name):
    expected = compiled(BLOCKS[name][0])(X.astype("float32"), W)
    assert_trees_close(compiled(fast(name))(X, W).astype("float32"), expected, "bfloat16")


@pytest.mark.hopper
def test_the_normalised_value_is_never_computed(cpu_custom_calls):
    programs = (jax.jit(fn).lower(X, W).compile().as_text() for fn in (block, fast("block")))
    assert [" exponential(" in text for text in programs] == [True, False]


@pytest.mark.hopper
def test_a_large_batch_runs_in_halves_that_share_their_scratch_memory(gpu_lowering):
    def workspaces():
        text = cuda_text(fast("block"), X, W)
        return [p["workspace"] for p in map(json.loads, problems_in(text)) if "prologue" in p]

    whole = workspaces()
    with mock.patch("jax_cudnn_conv._primitives.fed._HALVED_BYTES", X.nbytes):
        assert all(half + X.nbytes // 2 <= one + 256 for half, one in zip(workspaces(), whole))
        found = compiled(fast("block"))(X, W).astype("float32")
    assert whole
    assert_trees_close(found, compiled(block)(X.astype("float32"), W), "bfloat16")


def test_a_gradient_has_the_plain_layers():
    assert not prologues_of(with_gradients(fast("block")), X, W)


@pytest.mark.parametrize("name", ["jvp", "weights_alone", "checkpoint", "ensemble"])
def test_transformations(name):
    assert_as_accurate_as_lax(block, X, W, transformation=TRANSFORMATIONS[name])


def test_it_can_be_transposed_in_its_weights():
    def transposed(fn, x, w):
        return jax.linear_transpose(lambda own: fn(x, own, w), w)(x)

    def layer(x, own, w):
        return conv(normed(x, w), own)

    found, expected = (
        compiled(partial(transposed, f))(X, W) for f in (jcc.accelerate(layer), layer)
    )
    assert_trees_close(found, expected, "bfloat16")


@pytest.mark.hopper
@pytest.mark.usefixtures("cpu_custom_calls")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Manual])
def test_a_sharded_batch(kind):
    mesh = Mesh(jax.devices("cpu")[:2], "data", axis_types=AxisType.Auto)
    fn, specs = fast("block"), (P("data"), P())
    if kind == AxisType.Manual:
        fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=P("data"))
    args = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip((X, W), specs)]
    program = jax.jit(fn).lower(*args).compile()
    assert "prologue" in program.as_text() and "all-gather" not in program.as_text()
    assert_trees_close(program(*args), jax.jit(fast("block"))(X, W), "bfloat16")
