"""A gate after a convolution: the layer multiplies the halves of its result itself."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import gelu, relu, sigmoid, silu
from jax.sharding import AxisType, PartitionSpec

import jax_cudnn_conv as jcc
from jax_cudnn_conv._primitives.gated import gated_p

from ..support import calls, meshes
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


def wide_inputs(channels):
    x, w = normal(0, 2, 6, 8, channels, dtype="bfloat16"), normal(1, 3, 3, channels, 2 * channels)
    return x, w / np.float32(3 * channels**0.5), normal(2, 2 * channels)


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


@pytest.mark.parametrize(
    "transformed",
    [
        lambda f, x, w, b: jax.vmap(f, (0, None, 0))(jnp.stack([x, -x]), w, jnp.stack([b, -b])),
        lambda f, x, w, b: jax.vmap(f, (None, 0, None))(x, jnp.stack([w, -w]), b),
        lambda f, x, w, b: jax.jvp(f, (x, w, b), (-x, w * w, b[::-1])),
        lambda f, x, w, b: jax.grad(lambda b: (f(x, w, b) ** 2).sum())(b),
        lambda f, x, w, b: jax.checkpoint(f)(x, w, b),
        scanned,
    ],
)
def test_transformations(transformed):
    x, w, b = wide_inputs(32)
    fns = (
        compiled(with_gradients(partial(transformed, f))) for f in (jcc.accelerate(block), block)
    )
    # In TF32, since only tensor cores take a gate.
    with as_if_large(), jax.default_matmul_precision("default"):
        assert_trees_close(*(fn(np.float32(x), w, b) for fn in fns), "tf32")


def written(x, w, b):
    return jcc.conv(x, w, b, gate=("tanh", "sigmoid"))


@pytest.mark.parametrize("axis", range(2))
@pytest.mark.parametrize(
    ("kind", "fn"), [(AxisType.Auto, jcc.accelerate(block)), (AxisType.Explicit, written)]
)
def test_sharded(cpu_custom_calls, kind, fn, axis):
    def step(fn, *args):
        return jax.value_and_grad(lambda *args: (fn(*args) ** 2).sum(), (0, 1, 2))(*args)

    _, w, b = wide_inputs(16)
    args, mesh = (normal(0, 4, 8, 8, 16), w, b), meshes.mesh_of(kind)
    specs = PartitionSpec(*[None] * axis, "data"), PartitionSpec(), PartitionSpec()
    with jax.set_mesh(mesh), as_if_large(), jax.default_matmul_precision("default"):
        found = meshes.run(partial(step, fn), meshes.place(mesh, args, specs))
    assert_trees_close(found.results, step(block, *args), "tf32")
    assert "all-gather" not in found.kinds
