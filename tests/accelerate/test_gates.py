"""A gate after a convolution: the layer multiplies the halves of its result itself."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import gelu, relu, sigmoid, silu
from jax.sharding import AxisType

import jax_cudnn_conv as jcc
from jax_cudnn_conv._primitives.gated import gated_p

from ..support import calls
from ..support.cards import as_if_on, equations
from ..support.cases import as_if_large, assert_trees_close, normal
from ..support.norms import (
    assert_as_accurate_as_lax,
    assert_same,
    compiled,
    conv,
    normalised,
    with_gradients,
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

X, W, B = normal(0, 2, 4, 4, 8), normal(1, 3, 3, 8, 16, scale=0.2), normal(2, 16)


def gate(z, first=jnp.tanh, second=sigmoid, axis=-1):
    a, b = jnp.split(z, 2, axis)
    return first(a) * second(b)


def gates_in(fn, *args):
    found = equations(jax.make_jaxpr(jcc.accelerate(fn))(*args).jaxpr)
    gates = (eqn.params["gate"] for eqn in found if eqn.primitive is gated_p)
    return ", ".join(" ".join(h[0].kind if h else "-" for h in halves) for halves in gates)


def reused_half(z):
    a, b = jnp.split(z, 2, -1)
    return jnp.tanh(a) * sigmoid(b) + a


# What follows the convolution and its bias, and the gate that is found.
AFTER = {
    "split": (gate, "tanh sigmoid"),
    "glu": (jax.nn.glu, "- sigmoid"),
    "sliced": (lambda z: sigmoid(z[..., 8:]) * jnp.tanh(z[..., :8]), "tanh sigmoid"),
    "geglu": (lambda z: gelu(z[..., :8]) * z[..., 8:], "gelu -"),
    "channel_first": (lambda z: gate(z.transpose(0, 3, 1, 2), silu, relu, 1), "silu relu"),
    "flattened": (lambda z: gate(z.reshape(2, 16, 16)), "tanh sigmoid"),
    "conditioned": (lambda z: gate(z + jnp.asarray(normal(3, *z.shape))), "tanh sigmoid"),
    "cropped_first": (lambda z: gate(z[:, :-1]), "tanh sigmoid"),
    "then_a_norm": (lambda z: silu(normalised(gate(z), (1, 2))), "tanh sigmoid"),
    "of_a_dense_layer": (lambda z: jax.nn.glu(z @ W[0, 0].T), "- sigmoid"),
    "activated_first": (lambda z: gate(relu(z)), ""),
    "of_rows": (lambda z: gate(z, axis=1), ""),
    "interleaved": (lambda z: jnp.tanh(z[..., ::2]) * sigmoid(z[..., 1::2]), ""),
    "overlapping": (lambda z: jnp.tanh(z[..., :8]) * sigmoid(z[..., 4:12]), ""),
    "uneven": (lambda z: jnp.tanh(z[..., :15]) * sigmoid(z[..., 15:]), ""),
    "unknown": (lambda z: gate(z, jnp.sin), ""),
    "reused_half": (reused_half, ""),
    "also_returned": (lambda z: (gate(z), z), ""),
}


@pytest.mark.parametrize("name", AFTER)
def test_halves_of_a_layer(name):
    after, expected = AFTER[name]

    def fn(x, w, b):
        return after(conv(x, w) + b)

    assert gates_in(fn, X, W, B) == expected
    assert_same(fn, X, W, B)


def padded(x, w):
    x = jnp.pad(x, [(0, 0), (2, 0), (2, 0), (0, 0)]).transpose(0, 3, 1, 2)
    return lax.conv(x, w.transpose(3, 2, 0, 1), (1, 1), "VALID").transpose(0, 2, 3, 1)


def twins(x, w, b, layer=conv):
    return jnp.tanh(layer(x, w) + b) * sigmoid(layer(x, -w[::-1]) + b[::-1])


PAIRS = {
    "twins": (twins, "tanh sigmoid"),
    "padded_apart": (partial(twins, layer=padded), "tanh sigmoid"),
    "mapped": (lambda x, w, b: jax.vmap(lambda x: twins(x[None], w, b)[0])(x), "tanh sigmoid"),
    "no_biases": (lambda x, w, b: sigmoid(conv(x, w)) * gelu(conv(x, w * w)), "sigmoid gelu"),
    "other_biases": (
        lambda x, w, b: (
            silu(conv(x, w) - 1) * relu(conv(x, -w) + b - jnp.stack([b, 2 * b])[:, None, None])
        ),
        "silu relu",
    ),
    "other_inputs": (lambda x, w, b: jnp.tanh(conv(x, w)) * sigmoid(conv(-x, w)), ""),
    "other_windows": (lambda x, w, b: jnp.tanh(conv(x, w)) * sigmoid(conv(x, w[:1])), ""),
    "other_padding": (lambda x, w, b: jnp.tanh(conv(x, w)) * sigmoid(padded(x, w)), ""),
    "other_views": (lambda x, w, b: relu(conv(x, w)) * relu(conv(x, -w).swapaxes(1, 2)), ""),
    "linear_in_one": (lambda x, w, b: conv(x, w) * sigmoid(conv(x, -w)), ""),
}


@pytest.mark.parametrize("name", PAIRS)
def test_two_layers(name):
    fn, expected = PAIRS[name]
    assert gates_in(fn, X, W, B) == expected
    assert_same(fn, X, W, B)


def test_a_residual_block_keeps_its_junction():
    def fn(x, w, b):
        x = relu(conv(x, w[..., :8]) + x)
        return gate(conv(x, w) + b) + x

    assert gates_in(fn, X, W, B) == "tanh sigmoid"
    assert "carried" in str(jax.make_jaxpr(with_gradients(jcc.accelerate(fn)))(X, W, B))
    assert_same(fn, X, W, B)
    assert_trees_close(
        *(compiled(second_derivatives(f))(X, W, B) for f in (jcc.accelerate(fn), fn))
    )


def second_derivatives(fn):
    gradient = jax.grad(lambda *args: (fn(*args) ** 2).mean(), (0, 1, 2))
    return with_gradients(gradient)


def block(x, w, b):
    return gate(conv(x, w) + b.astype(x.dtype))


def dilated(x, w, b):
    numbers = ("NWC", "WIO", "NWC")
    x, w = x.reshape(2, 48, -1), w[0].astype(x.dtype)
    z = lax.conv_general_dilated(x, w, (1,), [(8, 0)], None, (4,), numbers)
    return gate(z + jnp.concatenate([x, x], -1))


def of_parts(x, w, b):
    return block(jnp.concatenate([x, -x], -1), jnp.concatenate([w, w[::-1]], 2), b)


wide_inputs = partial(doubling_inputs, (6, 8))


def gated_calls(fn, channels):
    with as_if_large():
        texts = problems_in(cuda_text(fn, *wide_inputs(channels)))
    return [text for text in texts if "gate" in json.loads(text)]


@pytest.mark.parametrize(
    ("fn", "channels"), [(block, 32), (block, 96), (twins, 32), (dilated, 64), (of_parts, 64)]
)
def test_the_gates_input_is_written_only_for_gradients(fn, channels):
    def in_bfloat16(x, w, b):
        return fn(x, w, b.astype(x.dtype))

    fast = jcc.accelerate(in_bfloat16)
    with as_if_on(90):
        (alone,), (trained,) = (gated_calls(f, channels) for f in (fast, with_gradients(fast)))
    assert list(calls.buffers(alone)[1]) == ["gated"]
    assert list(calls.buffers(trained)[1]) == ["gated", "y"]
    with as_if_large():
        assert_as_accurate_as_lax(in_bfloat16, *wide_inputs(channels))
        assert_as_accurate_as_lax(
            in_bfloat16, *wide_inputs(channels), transformation=lambda f, *args: f(*args)
        )


@pytest.mark.parametrize(("card", "channels"), [(80, 32), (90, 24)])
def test_without_a_kernel_the_gate_stays_in_xla(card, channels):
    with as_if_on(card):
        assert not gated_calls(jcc.accelerate(block), channels)


def scanned(f, x, w, b):
    return lax.scan(lambda x, w: (f(x, w, b), None), x, jnp.stack([w, -w]))[0]


@pytest.mark.parametrize("transformed", [*TRANSFORMATIONS, scanned])
def test_transformations(transformed):
    assert_same_when_transformed(transformed, block, *wide_inputs(32))


def written(x, w, b):
    return jcc.conv(x, w, b, gate=("tanh", "sigmoid"))


@pytest.mark.parametrize("axis", range(2))
@pytest.mark.parametrize(
    ("kind", "fn"), [(AxisType.Auto, jcc.accelerate(block)), (AxisType.Explicit, written)]
)
def test_sharded(cpu_custom_calls, kind, fn, axis):
    args = normal(0, 4, 8, 8, 16), *wide_inputs(16)[1:]
    with as_if_large(), jax.default_matmul_precision("default"):
        found = sharded_step(fn, args, kind, axis)
    assert_trees_close(found.results, step(block, *args), "tf32")
    assert "all-gather" not in found.kinds
