"""What a layer does for its neighbours: a norm's sums, and the gradient of a shared input."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..support import norms
from ..support.cards import as_if_on
from ..support.cases import as_if_borders_were_far_apart, as_if_large, assert_trees_close, normal
from ..support.norms import assert_same, compiled, conv, with_gradients
from ..support.platforms import ON_GPU, cuda_text, problems_in


@pytest.fixture(autouse=True)
def large():
    with as_if_large(), as_if_borders_were_far_apart(), jcc.options(autotune=False):
        yield


def inputs(channels=16, dtype="float32"):
    x = normal(0, 2, 4, 6, channels, dtype=dtype)
    return x, normal(1, 3, 3, channels, channels, scale=0.3 / channels**0.5)


def normed(x, w, axes=(0, 1, 2)):
    return norms.normalised(conv(x, w), axes).astype(x.dtype)


def residual_blocks(x, w, between=lambda x: 0):
    x = jax.nn.relu(x + normed(x, w))
    return between(x) + (normed(x, 2 * w) + x)


def activated_first(x, w):
    return x + conv(jax.nn.elu(conv(jax.nn.elu(x), w)), w)


def reflected(x, w, activation=jax.nn.elu):
    padded = jnp.pad(activation(x), ((0, 0), (0, 0), (1, 1), (0, 0)), "reflect")
    numbers = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(
        padded, w.astype(x.dtype), (1, 1), ((1, 1), (0, 0)), dimension_numbers=numbers
    )
    return x + conv(y, w)


def channel_first(x, w):
    def layer(sample):
        return lax.conv(sample[None], w.astype(x.dtype).transpose(3, 2, 0, 1), (1, 1), "SAME")[0]

    return jax.vmap(lambda sample: layer(layer(sample)) + sample)(x.transpose(0, 3, 1, 2))


def after_a_residual(x, w, reader=conv, activation=jax.nn.elu):
    return reader(activation(conv(jnp.sin(x), w) + x), -w)


def upsampled(x, w):
    return lax.conv_transpose(x, w[:2, :2].astype(x.dtype), (2, 2), "SAME")


def without_norms(x, w):
    for sign in (1, -1):
        x = jax.nn.relu(conv(jax.nn.relu(conv(x, sign * w)), w) + x)
    return x


# With the kinds of junction in its calls.
BLOCKS = {
    "residual_blocks": (residual_blocks, ["add", "relu"]),
    "read_before_the_layer": (partial(residual_blocks, between=jnp.sin), ["add"]),
    "activated_first": (activated_first, ["add"]),
    "reflected": (reflected, ["add"]),
    "channel_first": (channel_first, ["add"]),
    "two_layers": (lambda x, w: jnp.sin(conv(x, w)) * jnp.cos(conv(x, -w)), ["add"]),
    "after_a_residual": (after_a_residual, ["elu"]),
    "leaky": (partial(after_a_residual, activation=jax.nn.leaky_relu), ["leaky_relu"]),
    "not_read_from_its_result": (partial(after_a_residual, activation=jax.nn.silu), []),
    "then_upsampled": (partial(after_a_residual, reader=upsampled), ["elu"]),
    "then_read_by_xla": (
        partial(after_a_residual, reader=lambda x, w: conv(x, w) * jnp.sin(x)),
        [],
    ),
    "without_norms": (without_norms, ["add", "relu"]),
    "its_own_residual": (lambda x, w: conv(x, w) + x, []),
    "read_by_xla": (lambda x, w: conv(x, w) * jnp.sin(x), []),
}


def calls_of(fn, *args):
    return list(map(json.loads, problems_in(cuda_text(with_gradients(jcc.accelerate(fn)), *args))))


def junctions_of(fn, *args):
    found = []
    for problem in calls_of(fn, *args):
        made_by = [step["kind"] for step in problem.get("made_by", ())]
        made_by += [step["kind"] for step in problem.get("epilogue", ()) if "at_output" in step]
        found += made_by or ["add" for role, _ in problem["inputs"] if role == "carried"]
    return sorted(set(found))


@pytest.mark.hopper
@pytest.mark.parametrize("name", BLOCKS)
def test_a_shared_input_gets_its_gradient_in_the_layers_call(name):
    block, expected = BLOCKS[name]
    assert junctions_of(block, *inputs(32, "bfloat16")) == expected


def test_other_cards_keep_the_pass_that_also_sums_the_bias_gradient():
    with as_if_on(80):
        calls = calls_of(lambda x, w: after_a_residual(x, w), *inputs(32, "bfloat16"))
    (only,) = (call for call in calls if call["op"] == "bias_grad")
    assert only["epilogue"][-1]["kind"] == "elu"


@pytest.mark.parametrize("name", BLOCKS)
def test_values_and_gradients(backend, name):
    # The calls take these steps only on tensor cores, whose stand-in is exact.
    with jax.default_matmul_precision("highest" if ON_GPU else "default"):
        assert_same(BLOCKS[name][0], *inputs())


@pytest.mark.parametrize("channels", [32, 136], ids=["resident", "streamed"])
def test_on_tensor_cores(backend, channels):
    def block(x, w):
        return x + normed(jax.nn.silu(normed(x, w, (1, 2))), w)

    x, w = inputs(channels, "float16")
    found = compiled(with_gradients(jcc.accelerate(block)))(x, w)
    with jax.default_matmul_precision("highest"):
        expected = compiled(with_gradients(block))(x.astype("float32"), w)
    assert_trees_close(jax.tree.map(jnp.float32, found), expected, "float16")
    with as_if_on(90):
        moments = [p.get("moments") for p in calls_of(block, x, w) if p["op"] == "fprop"]
    assert moments == ["sample", "channel"]


def second_derivative(fn, x, w):
    gradient = jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))
    return jax.grad(lambda *args: sum((g**2).sum() for g in gradient(*args)), (0, 1))(x, w)


TRANSFORMATIONS = {
    "jvp": lambda fn, x, w: jax.jvp(fn, (x, w), (jnp.cos(x), jnp.sin(w))),
    "weights_alone": lambda fn, x, w: with_gradients(partial(fn, x))(w),
    "input_alone": lambda fn, x, w: with_gradients(fn)(x, w)[1][0],
    "second_derivative": second_derivative,
    "checkpoint": lambda fn, x, w: with_gradients(jax.checkpoint(fn))(x, w),
    "vmap_of_grad": lambda fn, x, w: jax.vmap(with_gradients(fn), (0, None))(jnp.stack([x, -x]), w),
    "grad_of_vmap": lambda fn, x, w: with_gradients(jax.vmap(fn, (0, None)))(jnp.stack([x, -x]), w),
    "ensemble": lambda fn, x, w: with_gradients(jax.vmap(fn, (None, 0)))(x, jnp.stack([w, -w])),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("block", ["residual_blocks", "then_upsampled"])
def test_transformations(gpu_lowering, block, name):
    fn, _ = BLOCKS[block]
    found = compiled(partial(TRANSFORMATIONS[name], jcc.accelerate(fn)))(*inputs(8))
    # XLA's own cuDNN call fails for an ensemble of transposed layers.
    with jax.default_device(jax.devices("cpu")[0]):
        expected = compiled(partial(TRANSFORMATIONS[name], fn))(*inputs(8))
    assert_trees_close(found, expected, "float32")


def test_a_linear_block_can_still_be_transposed(gpu_lowering):
    x, w = inputs()

    def transposed(fn):
        return jax.linear_transpose(lambda x: fn(x, w), x)(x)

    def block(x, w):
        return x + conv(conv(x, w), w)

    assert_trees_close(transposed(jcc.accelerate(block)), transposed(block), "float32")


def test_a_layer_with_an_activation_leaves_the_sums_to_a_pass():
    def block(x, w):
        return norms.normalised(jax.nn.relu(conv(x, w)), (0, 1, 2)).astype(x.dtype)

    assert not any("moments" in p for p in calls_of(block, *inputs(32, "bfloat16")))


@pytest.mark.parametrize(("layers", "cuts"), [(3, 0), (4, 2), (6, 4)])
def test_a_long_sum_of_skips_is_written_as_it_goes(gpu_lowering, layers, cuts):
    def wavenet(x, w):
        skips = []
        for _ in range(layers):
            skips.append(conv(jnp.sin(x), w))
            x *= skips[-1]
        return sum(skips[1:], skips[0]) * x

    eqns = jax.make_jaxpr(jcc.accelerate(wavenet))(*inputs()).eqns
    assert [eqn.primitive.name for eqn in eqns].count("optimization_barrier") == cuts
    assert_same(wavenet, *inputs())
