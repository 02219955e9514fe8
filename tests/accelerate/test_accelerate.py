import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..support.cases import assert_trees_close, normal
from ..support.platforms import cuda_calls, cuda_text

X, W, BIAS = normal(0, 4, 7, 6, 8), normal(1, 3, 3, 8, 8, scale=0.1), normal(2, 8)
KEY = jax.random.key(0)

pytestmark = pytest.mark.usefixtures("exact")


@pytest.fixture
def exact():
    with jax.default_matmul_precision("highest"), jcc.options(autotune=False):
        yield


def conv(x, w, padding="SAME"):
    return lax.conv_general_dilated(
        x, w, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def layer(x, w, bias):
    return jnp.tanh(conv(x, w) + bias)


def fused(fn, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        rows = jcc.explain(jcc.accelerate(fn, "xla"), *args)
    assert {row.reason for row in rows} == {'implementation="xla"'}
    return [row.fused for row in rows]


def check(fn, *args):
    """The same values and gradients both ways round, with no convolution left to XLA."""

    def gradient(fn):
        def loss(*args):
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(fn(*args)))

        return jax.value_and_grad(loss, range(len(args)))

    with jax.default_device(jax.devices("cpu")[0]):
        values, gradients = jax.jit(fn)(*args), jax.jit(gradient(fn))(*args)[1]
    for fast in (gradient(jcc.accelerate(fn)), jcc.accelerate(gradient(fn))):
        assert "convolution" not in cuda_calls(fast, *args)
        assert_trees_close(jax.jit(fast)(*args)[1], gradients)
    assert_trees_close(jax.jit(jcc.accelerate(fn))(*args), values)


@pytest.mark.parametrize("name", ["sigmoid", "relu", "tanh", "silu", "gelu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mapped", [False, True])
def test_bias_and_activation_are_fused(name, dtype, mapped):
    def fn(x, w, bias):
        return getattr(jax.nn, name)(conv(x, w) + bias)

    x, w, bias = (array.astype(jnp.dtype(dtype)) for array in (X, W, BIAS))
    if mapped:
        fn, x = jax.vmap(fn, (0, None, None)), x[:, None]
    assert fused(fn, x, w, bias) == [("bias", name)]


@jax.custom_jvp
def relu(z):
    return jnp.maximum(z, 0)


relu.defjvp(lambda primals, tangents: (relu(*primals), *tangents))

EPILOGUES = {
    "written_out_silu": (lambda z, b: jax.nn.sigmoid(z) * z, ("silu",)),
    "bias_first": (lambda z, b: jax.nn.relu(b + z), ("bias", "relu")),
    "broadcast_bias": (lambda z, b: z + jnp.broadcast_to(b, z.shape), ("bias",)),
    "tiled_bias": (lambda z, b: z + jnp.tile(b[:4], (*z.shape[:-1], 2)), ("bias",)),
    "empty_pad": (lambda z, b: jnp.tanh(jnp.pad(z, 0, "reflect") + b), ("bias", "tanh")),
    "flattened": (lambda z, b: jnp.tanh((z.reshape(-1, 8) + b).ravel()), ("bias", "tanh")),
    "two_biases": (lambda z, b: jnp.tanh(z + b + b), ("bias", "bias", "tanh")),
    "maximum_is_not_relu": (lambda z, b: jnp.maximum(z + b, 0), ("bias", "maximum")),
    "another_rule_named_relu": (lambda z, b: relu(z + b), ("bias",)),
    "exact_gelu": (lambda z, b: jax.nn.gelu(z, approximate=False), ("gelu_exact",)),
    "sum_used_twice": (lambda z, b: (jax.nn.relu(z := z + b), z), ("bias",)),
    "convolution_used_twice": (lambda z, b: jnp.tanh(z + b) * z, ()),
    "sigmoid_used_twice": (lambda z, b: (z * (s := jax.nn.sigmoid(z)), s), ()),
    "bias_along_another_axis": (lambda z, b: z.reshape(4, 8, -1) + b[:, None], ()),
    "bias_by_sample": (lambda z, b: z + jnp.stack([b] * 4)[:, None, None], ("bias",)),
    "scalar": (lambda z, b: z + 1, ("bias",)),
    "doubled": (lambda z, b: z + z, ()),
}


@pytest.mark.parametrize(("epilogue", "expected"), EPILOGUES.values(), ids=EPILOGUES)
def test_only_what_is_safe_is_fused(backend, epilogue, expected):
    def fn(x, w, bias):
        return epilogue(conv(x, w), bias)

    assert fused(fn, X, W, BIAS) == [expected]
    check(fn, X, W, BIAS)


def test_one_convolution_as_another_s_bias(backend):
    x = X[:1, :3, :3]
    check(lambda x, w: jnp.tanh(conv(x, w, "VALID") + conv(2 * x, w, "VALID")), x, W)


PADS = {
    "zeros": (lambda x: jnp.pad(x, ((0, 0), (2, 0), (1, 1), (0, 0))), True),
    "lax": (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, 2, 0), (0, 0, 0), (0, 0, 0)]), True),
    "then_a_new_axis": (lambda x: jnp.pad(x[0], ((1, 1), (2, 0), (0, 0)))[None], True),
    "ones": (lambda x: jnp.pad(x, ((0, 0), (2, 0), (1, 1), (0, 0)), constant_values=1), False),
    "batch": (lambda x: jnp.pad(x, ((1, 0), (1, 1), (1, 1), (0, 0))), False),
    "crop": (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (-1, 0, 0), (0, 0, 0), (0, 0, 0)]), False),
    "interior": (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 1), (0, 0, 0), (0, 0, 0)]), True),
    "then_mixed": (
        lambda x: jnp.pad(x, ((0, 0), (1, 0), (0, 0), (0, 0))).reshape(4, 6, 8, 8),
        False,
    ),
}


@pytest.mark.parametrize(("pad", "absorbed"), PADS.values(), ids=PADS)
def test_a_zero_pad_joins_the_convolution(backend, pad, absorbed):
    def fn(x, w):
        return conv(pad(x), w)

    assert ("pad[" not in str(jax.make_jaxpr(jcc.accelerate(fn))(X, W))) == absorbed
    check(fn, X, W)


@jax.custom_vjp
def with_own_vjp(x, w, bias):
    return layer(x, w, bias)


with_own_vjp.defvjp(
    lambda *args: (layer(*args), args),
    lambda args, dy: jax.vjp(layer, *args)[1](2 * dy),
)


@jax.custom_jvp
def with_own_jvp(x, w, bias):
    return layer(x, w, bias)


with_own_jvp.defjvp(lambda p, t: (layer(*p), 3 * conv(t[0], p[1])))


def in_shard_map(x, w, bias):
    devices = jax.devices()[:4]
    mesh = jax.sharding.Mesh(np.array(devices), "data")
    return jax.shard_map(layer, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"))(
        x, w, bias
    )


NESTED = {
    "jit": jax.jit(layer),
    "checkpoint": jax.checkpoint(layer),
    "scan": lambda x, w, b: lax.scan(lambda x, w: (layer(x, w, b), None), x, jnp.stack([w, -w]))[0],
    "cond": lambda x, w, b: lax.cond(b[0] > 0, layer, lambda x, w, b: conv(x, w), x, w, b),
    "shard_map": in_shard_map,
    "jit_in_checkpoint_in_jit": jax.jit(jax.checkpoint(jax.jit(in_shard_map))),
    "custom_vjp": with_own_vjp,
    "custom_jvp": with_own_jvp,
    "ensemble": lambda x, w, b: jax.vmap(layer, (None, 0, 0))(
        x, jnp.stack([w, -w]), jnp.stack([b, b])
    ),
    "per_example": lambda x, w, b: jax.vmap(
        jax.grad(lambda w, x: layer(x[None], w, b).sum()), (None, 0)
    )(w, x),
    "beside_ours": lambda x, w, b: layer(jcc.conv_bias_sigmoid(x, w, b), w, b),
}


@pytest.mark.parametrize("fn", NESTED.values(), ids=NESTED)
def test_nested(backend, fn):
    check(fn, X, W, BIAS)


def test_while_loop_and_references(backend):
    def fn(x, w, bias):
        total = jax.new_ref(jnp.zeros_like(x))

        def body(i):
            total[...] += layer(x * i, w, bias)
            return i + 1

        lax.while_loop(lambda i: i < 3, body, 0)
        return total[...]

    assert cuda_calls(jcc.accelerate(fn), X, W, BIAS) == {"fprop": 1, "while": 1}
    assert_trees_close(jax.jit(jcc.accelerate(fn))(X, W, BIAS), jax.jit(fn)(X, W, BIAS))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.gelu(nn.Conv(8, (3, 3), 2)(x))
        x = nn.relu(nn.ConvTranspose(6, (4, 4), (2, 2))(x))
        x = nn.BatchNorm(not train)(nn.Conv(6, (3, 3), feature_group_count=6, use_bias=False)(x))
        return nn.sigmoid(nn.Conv(1, (3,), padding="CAUSAL")(x[:, 0]))


def test_flax_linen(backend):
    variables = Linen().init(KEY, X, False)

    def fn(variables, x):
        return Linen().apply(variables, x, train=True, mutable="batch_stats")

    layers = [("bias", "gelu"), ("bias", "relu"), (), ("bias", "sigmoid")]
    assert fused(fn, variables, X) == layers
    assert "pad[" not in str(jax.make_jaxpr(jcc.accelerate(fn))(variables, X))
    check(fn, variables, X)


def test_equinox(backend):
    first, second = eqx.nn.Conv2d(8, 6, 3, key=KEY), eqx.nn.ConvTranspose2d(6, 5, 4, 2, key=KEY)
    x = X.transpose(0, 3, 1, 2)

    def fn(layers, x):
        return jax.vmap(lambda x: jax.nn.sigmoid(layers[1](jax.nn.silu(layers[0](x)))))(x)

    assert fused(fn, (first, second), x) == [("bias", "silu"), ("bias", "sigmoid")]
    check(fn, (first, second), x)
    model = eqx.nn.Sequential([first, eqx.nn.Lambda(jax.nn.relu)])
    assert_trees_close(jcc.accelerate(lambda model, x: model(x))(model, x[0]), model(x[0]))
    assert_trees_close(jcc.accelerate(model)(x[0]), model(x[0]))


def test_arguments_and_results_that_are_not_arrays_pass_through():
    def fn(x, repeats, *, train, name):
        for _ in range(repeats if train else 0):
            x = layer(x, W, BIAS)
        return {"x": x, "name": name, "none": None}

    found = jcc.accelerate(fn)(X, np.int64(2), train=True, name="a")
    assert (found["name"], found["none"]) == ("a", None)
    assert_trees_close(found["x"], fn(X, 2, train=True, name="a")["x"])


def test_a_jitted_function_is_not_compiled_again():
    fast, compiled = jcc.accelerate(jax.jit(layer)), []
    fast(X, W, BIAS)

    def listener(event, *_, **__):
        compiled.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        fast(X, W, BIAS)
        assert not compiled
        with jcc.options(workspace_limit=2**20):
            fast(X, W, BIAS)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_implementation():
    assert "kernels" not in cuda_text(jcc.accelerate(layer, "cudnn"), X, W, BIAS)
    assert cuda_calls(jcc.accelerate(layer, implementation="xla"), X, W, BIAS) == {"convolution": 1}
    with pytest.raises(ValueError, match="implementation"):
        jcc.accelerate(layer, "fast")
    with pytest.raises(TypeError, match="takes a function"):
        jcc.accelerate(3)


def test_what_cudnn_cannot_take_is_left_and_listed():
    x, w = X.astype("int16"), W.astype("int16")
    (row,) = jcc.plan("H100", jcc.accelerate(conv), x, w)  # lax cannot run it on a GPU either.
    assert row.reason == "cuDNN does not take int16"
    with pytest.raises(ValueError, match="does not take int16"):
        jcc.accelerate(conv, "cudnn")(x, w)
