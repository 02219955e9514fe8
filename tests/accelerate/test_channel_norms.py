"""Layer and RMS norms over the channels, which run as one pass each way."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc
from jax_cudnn_conv._primitives.norm import norm_p

from ..support.cards import equations
from ..support.cases import assert_trees_close, normal
from ..support.norms import (
    assert_as_accurate_as_lax,
    assert_same,
    block_inputs,
    compiled,
    conv,
    normalised,
    with_gradients,
)
from .test_links import TRANSFORMATIONS

pytestmark = pytest.mark.usefixtures("gpu_lowering")

INPUTS = block_inputs((2, 3, 5, 8))


def in_flax(module, y, a, b):
    return module.apply({"params": {"scale": a, "bias": b}}, y)


def in_haiku(make, y, a, b):
    run = hk.transform(lambda y: make(name="norm")(y))
    return run.apply({"norm": {"scale": a, "offset": b}}, None, y)


def in_equinox(module, y, a, b):
    """On channel-first samples, with a map over each of the other axes."""
    module = eqx.tree_at(lambda m: (m.weight, m.bias), module, (a, b))
    by_pixel = jax.vmap(jax.vmap(module, 1, 1), 2, 2)
    return jax.vmap(by_pixel)(y.transpose(0, 3, 1, 2))


def factored(y, a, b):
    mean = y.mean(-1, keepdims=True)
    scale = a * (jnp.square(y).mean(-1, keepdims=True) - mean**2 + 1e-3) ** -0.5
    return y * scale + (b - mean * scale)


def on_rows(y, a, b):
    rows = y.reshape(-1, y.shape[-1])
    return (rows - rows.mean(1)[:, None]) / jnp.sqrt(rows.var(1) + 1e-5)[:, None] * (1 + a)


def tiled(y, a, b):
    return y * jnp.tile(lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-5), 8) * jnp.tile(a, (5, 1))


@jax.custom_jvp
def shifted(y, other):
    return y + other.sum()


shifted.defjvp(lambda primals, dots: (shifted(*primals), shifted(*dots)))


def unit_length(y, a, b, least=1e-12):
    length = jnp.linalg.norm(y, axis=-1, keepdims=True)
    return jax.nn.silu(y / jnp.maximum(length, least) * 8**0.5 * a)


def layer_norm(y, a, b):
    return (normalised(y, -1) * a + b).astype(y.dtype)


# With what each becomes.
SPELLINGS = {
    "flax": (partial(in_flax, nn.LayerNorm()), "layer scale add"),
    "flax_centred": (partial(in_flax, nn.LayerNorm(use_fast_variance=False)), "layer scale add"),
    "flax_rms": (partial(in_flax, nn.RMSNorm()), "rms scale"),
    "haiku": (partial(in_haiku, partial(hk.LayerNorm, -1, True, True)), "layer scale add"),
    "haiku_rms": (partial(in_haiku, partial(hk.RMSNorm, -1)), "rms scale"),
    "equinox": (partial(in_equinox, eqx.nn.LayerNorm(8)), "layer scale add"),
    "equinox_rms": (partial(in_equinox, eqx.nn.RMSNorm(8)), "rms scale add"),
    "standardize": (lambda y, a, b: jax.nn.gelu(jax.nn.standardize(y)), "layer gelu"),
    "factored": (factored, "layer scale add"),
    "on_rows": (on_rows, "layer scale"),
    "tiled": (tiled, "rms scale"),
    "unit_length": (unit_length, "rms scale silu"),
    "often_clamped": (partial(unit_length, least=3.0), "rms scale silu"),
    "twice": (lambda y, a, b: layer_norm(layer_norm(y, a, b), b, a), "layer scale add, " * 2),
    "with_a_skip": (lambda y, a, b: y + layer_norm(y, a, b), "layer scale add"),
    "then_by_sample": (lambda y, a, b: layer_norm(y, a, b) * y[:, :1, :1], "layer scale add"),
    "unbiased": (lambda y, a, b: y * lax.rsqrt((y * y).sum(-1, keepdims=True) / 7), "rms scale"),
    "not_centred": (lambda y, a, b: y / jnp.sqrt(y.var(-1, keepdims=True) + 1e-5), ""),
    "epsilon_outside": (lambda y, a, b: y / (jnp.linalg.norm(y, axis=-1, keepdims=True) + 1), ""),
    "over_a_row": (lambda y, a, b: normalised(jnp.tile(y, (1, 3, 1, 1))[:, :8], 1), ""),
    "in_groups": (lambda y, a, b: normalised(y.reshape(2, 3, 5, 2, 4), -1), ""),
    "weighted": (lambda y, a, b: y * lax.rsqrt((y * y * a).mean(-1, keepdims=True)), ""),
    "into_a_rule": (
        lambda y, a, b: shifted(y - y.mean(-1, keepdims=True), jnp.stack([a, b]).reshape(16, 1)),
        "",
    ),
    "statistics_read": (
        lambda y, a, b: (y * (r := lax.rsqrt((y * y).mean(-1, keepdims=True))), r),
        "",
    ),
}


def after_a_layer(norm):
    return lambda x, w, a, b: norm(conv(x, w), a, b)


def norms_of(fn, *args):
    found = equations(jax.make_jaxpr(jcc.accelerate(fn))(*args).jaxpr)
    return [
        " ".join(["layer" if norm.spread.centres else "rms", *(step.kind for step in norm.steps)])
        for norm in (eqn.params["norm"] for eqn in found if eqn.primitive is norm_p)
    ]


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    norm, expected = SPELLINGS[name]
    assert norms_of(after_a_layer(norm), *INPUTS) == list(filter(None, expected.split(", ")))
    assert_same(after_a_layer(norm), *INPUTS)


@pytest.mark.parametrize(("channels", "dtype"), [(12, "bfloat16"), (1032, "float32")])
def test_rows_that_the_kernel_cannot_hold_are_left(channels, dtype):
    types = [jax.ShapeDtypeStruct(s, dtype) for s in ((2, 4, 4), (1, 4, channels), (), ())]
    assert not norms_of(after_a_layer(layer_norm), *types)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("result", ["narrow", "float32"])
@pytest.mark.parametrize("mean", [0, 1000])
def test_against_float64(dtype, result, mean):
    """With that mean, the sum of the squares would overflow float16."""

    def fn(x, a, b):
        z = normalised(x, -1, centred=True) * a + b
        return conv(z.astype(x.dtype) if result == "narrow" else z, jnp.eye(16)[None])

    x = (mean + 8 * normal(0, 2, 9, 16)).astype(dtype)
    x[0, 0] = 3
    assert norms_of(fn, x, x[0, 1], x[0, 2]) == ["layer scale add"]
    assert_as_accurate_as_lax(fn, x, 1 + normal(1, 16, scale=0.2), normal(2, 16))


def test_a_nan_stays_at_its_position():
    x, w, a, b = block_inputs((2, 6, 8))
    x[1, 2, 3] = np.nan
    fn = after_a_layer(layer_norm)
    found, expected = (
        jax.grad(lambda x, f=f: f(x, w, a, b).var(-1)[0].sum())(x) for f in (jcc.accelerate(fn), fn)
    )
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    np.testing.assert_array_equal(
        np.isnan(jcc.accelerate(fn)(x, w, a, b)), np.isnan(fn(x, w, a, b))
    )


def block(x, w):
    return conv(jax.nn.gelu(layer_norm(conv(x, w), w[0, 0, 0], w[0, 0, 1])), w)


def scanned(fn, x, w):
    return with_gradients(lambda x, w: lax.scan(lambda x, _: (fn(x, w), 0), x, length=2)[0])(x, w)


@pytest.mark.parametrize(
    "transformation", [*TRANSFORMATIONS.values(), scanned], ids=[*TRANSFORMATIONS, "scan"]
)
def test_transformations(transformation):
    found, expected = (
        compiled(partial(transformation, fn))(*INPUTS[:2]) for fn in (jcc.accelerate(block), block)
    )
    assert_trees_close(found, expected, "float32")


@pytest.mark.usefixtures("cpu_custom_calls")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_a_sharded_batch(kind):
    manual = kind == AxisType.Manual
    mesh = Mesh(jax.devices("cpu")[:2], "data", axis_types=AxisType.Auto if manual else kind)
    fn, specs = jcc.accelerate(block), (P("data"), P())
    if manual:
        fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=P("data"))

    def step(fn):
        return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)))

    expected = step(block)(*INPUTS[:2])
    with jax.set_mesh(mesh):
        args = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(INPUTS, specs)]
        text = step(fn).lower(*args).compile().as_text()
        assert "norm_backward" in text and "all-gather" not in text
        assert_trees_close(step(fn)(*args), expected)


def test_the_plan_has_a_row_for_each_way():
    step = jax.grad(lambda *args: jcc.accelerate(after_a_layer(layer_norm))(*args).var(), (1, 2))
    rows = [row for row in jcc.plan("H100", step, *INPUTS) if row.engine == "norm"]
    assert [(row.operation, row.fused) for row in rows] == [
        ("norm", ("scale", "bias")),
        ("norm_backward", ("scale",)),
    ]
    assert all(row.floor > 0 and row.shapes == ((1, 30, 8),) for row in rows)
