"""Which sums and steps around a convolution `accelerate` takes, however a norm is spelled."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import relu, sigmoid, silu

import jax_cudnn_conv as jcc

from ..support.cases import normal
from ..support.norms import (
    assert_same,
    block,
    block_inputs,
    conv,
    normalised,
    passes,
)

pytestmark = pytest.mark.usefixtures("gpu_lowering")

KEY = jax.random.key(0)
# Every axis is as long as the others, so a sum along a wrong one is no error, but a wrong number.
X, W, SCALE, SHIFT = block_inputs((4, 4, 4, 4))
SPACE, ALL = (1, 2), (0, 1, 2)
# The pass for the mean and the variance, by each formula.
FAST, CENTRED = "moments", "moments, sum(add square)"


def squeeze_and_excite(y, a, b):
    y = silu(normalised(y, ALL) * a + b)
    return y * sigmoid(y.mean(SPACE, keepdims=True) * a)


def film(y, a, b):
    by_sample = jnp.outer(b, a)[:, None, None]
    return relu((normalised(y, SPACE) * a + b) * (1 + by_sample) + by_sample)


def read_twice(y, a, b):
    y = relu(normalised(y, ALL) * a + b)
    return y, y * b


def folded(y, a, b):
    factor = a * lax.rsqrt(y.var(ALL) + 1e-3)
    return y * factor + (b - y.mean(ALL) * factor)


def channel_first(y, a, b):
    return normalised(y.transpose(0, 3, 1, 2), (0, 2, 3)) * a[:, None, None]


def two_norms(y, a, b):
    return normalised(silu(normalised(y, ALL) * a), SPACE, centred=True) * b


def gated_by(pool):
    def gated(y, a, b):
        y = silu(normalised(y, ALL) * a)
        return y * sigmoid(pool(y) * b)

    return gated


def adaptive_pool(y):
    return jax.vmap(eqx.nn.AdaptiveAvgPool2d(1))(y.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)


def rows_first(y):
    return y.mean(1, keepdims=True).sum(2, keepdims=True)


GATED, UNGATED = f"{FAST}, sum(add scale silu), add scale silu scale", f"{FAST}, add scale silu"
BY_HAND = {
    "whole_window": (gated_by(lambda y: nn.avg_pool(y, (4, 4))), GATED),
    "adaptive_pool": (gated_by(adaptive_pool), GATED),
    "axis_by_axis": (gated_by(rows_first), GATED),
    "window_then_axis": (gated_by(lambda y: nn.avg_pool(y, (1, 4)).mean((0, 1))), GATED),
    "batch_first": (gated_by(lambda y: y.mean((0, 1)).mean(0)), UNGATED),
    "bent_between": (gated_by(lambda y: jnp.sin(y.mean(1)).mean((0, 1))), UNGATED),
    "inverted_between": (gated_by(lambda y: (1 / (9 + y.mean(1))).mean((0, 1))), UNGATED),
    "padded_window": (gated_by(lambda y: nn.avg_pool(y, (4, 4), (9, 9), [(1, 0)] * 2)), UNGATED),
    "part_of_a_window": (gated_by(lambda y: nn.avg_pool(y, (3, 4), (4, 4))), UNGATED),
    "variance_by_axes": (
        lambda y, a, b: (y - rows_first(y) / 4) * lax.rsqrt(rows_first(y * y) + 1),
        f"{FAST}, add scale",
    ),
    "divided": (
        lambda y, a, b: (y - y.mean(ALL)) / jnp.sqrt(y.var(ALL) + 1e-5) * a + b,
        f"{CENTRED}, add scale add",
    ),
    "by_std": (
        lambda y, a, b: (y - y.mean(SPACE, keepdims=True)) / y.std(SPACE, keepdims=True),
        f"{CENTRED}, add scale",
    ),
    "whole_sample": (lambda y, a, b: normalised(y, (1, 2, 3)) * a, f"{FAST}, add scale"),
    "rms": (
        lambda y, a, b: y * lax.rsqrt((y**2.0).mean(SPACE, keepdims=True)) * a,
        f"{FAST}, scale",
    ),
    "folded": (folded, f"{CENTRED}, scale add"),
    "film": (film, f"{FAST}, add scale add relu"),
    "gate": (lambda y, a, b: y * sigmoid(y.mean(SPACE, keepdims=True)), "sum(), scale"),
    "squeeze_and_excite": (
        squeeze_and_excite,
        f"{FAST}, sum(add scale add silu), add scale add silu scale",
    ),
    "global_mean": (
        lambda y, a, b: silu(normalised(y, ALL) * a).mean(SPACE),
        f"{FAST}, sum(add scale silu)",
    ),
    "residual": (lambda y, a, b: relu(normalised(y, ALL) * a + X), f"{FAST}, add scale, relu"),
    "plain_residual": (lambda y, a, b: normalised(y, ALL) * a + X, f"{FAST}, add scale, "),
    "read_twice": (read_twice, f"{FAST}, add scale add relu"),
    "before": (lambda y, a, b: conv(silu(normalised(y + X, ALL)), W), f"{FAST}, add scale silu"),
    "transposed": (channel_first, f"{FAST}, add scale"),
    "two_norms": (two_norms, f"{FAST}, add scale silu, sum(), sum(add square), add scale"),
    "concatenated": (
        lambda y, a, b: normalised(jnp.concatenate([y, X + a], -1), (1, 2, 3)),
        "sum(square), add scale",
    ),
    "over_channels": (lambda y, a, b: normalised(y, -1) * a, ""),
    "over_one_spatial_axis": (lambda y, a, b: normalised(y, (0, 1)) * a, ""),
    "only_centred": (lambda y, a, b: y - y.mean(SPACE, keepdims=True), ""),
    "product_of_two": (lambda y, a, b: y * ((y - a) * (y - b)).mean(SPACE, keepdims=True), ""),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_norms_written_by_hand(name):
    after, expected = BY_HAND[name]

    def fn(x, w, a, b):
        return after(conv(x, w), a, b)

    assert passes(fn, X, W, SCALE, SHIFT) == expected
    assert_same(fn, X, W, SCALE, SHIFT)


@pytest.mark.parametrize("shape", [(3, 17, 6), (2, 2, 3, 3, 4), (1, 4, 5, 6)])
@pytest.mark.parametrize("groups", [None, 2])
def test_any_rank_and_batch(shape, groups):
    fn = partial(block, groups=groups)
    assert passes(fn, *block_inputs(shape)) == f"{FAST}, add scale add silu"
    assert_same(fn, *block_inputs(shape))


LINEN = {
    "batch": (partial(nn.BatchNorm, use_running_average=False), FAST),
    "batch_centred": (
        partial(nn.BatchNorm, use_running_average=False, use_fast_variance=False),
        CENTRED,
    ),
    "group": (partial(nn.GroupNorm, 2), FAST),
    "instance": (nn.InstanceNorm, FAST),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LINEN)
def test_linen(name, dtype):
    norm, sums = LINEN[name]
    model = nn.Sequential(
        [nn.Conv(4, (3, 3), use_bias=False, dtype=dtype), norm(dtype=dtype), silu]
    )
    variables = jax.tree.map(
        lambda leaf: 1 + normal(5, *leaf.shape, scale=0.2), jax.eval_shape(model.init, KEY, X)
    )
    fn = partial(model.apply, mutable=["batch_stats"])
    assert passes(fn, variables, X) == f"{sums}, add scale add silu"
    if dtype == "float32":
        assert_same(fn, variables, X)


@pytest.mark.parametrize("name", ["batch", "ema", "group"])
def test_equinox(name):
    def build():
        grouped = name == "group"
        norm = eqx.nn.GroupNorm(2, 4) if grouped else eqx.nn.BatchNorm(4, "batch", mode=name)
        layers = [eqx.nn.Conv2d(4, 4, 3, padding=1, use_bias=False, key=KEY), norm]
        return eqx.nn.Sequential([*layers, eqx.nn.Lambda(silu)])

    model, state = eqx.nn.make_with_state(build)()
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def fn(params, x):
        mapped = jax.vmap(eqx.combine(params, static), (0, None), (0, None), axis_name="batch")
        return jax.tree.leaves(eqx.filter(mapped(x, state), eqx.is_inexact_array))

    assert passes(fn, params, X) == f"{CENTRED}, add scale add silu"
    assert_same(fn, params, X)


def test_what_stays_in_lax():
    small = block_inputs((4, 3, 3, 4))
    assert passes(block, *small) == ""
    ensemble = jax.vmap(block, (None, 0, None, None))
    assert passes(ensemble, X, jnp.stack([W, -W]), SCALE, SHIFT) == ""
    unchanged = jax.make_jaxpr(jcc.accelerate(block, implementation="xla"))(X, W, SCALE, SHIFT)
    assert "jax_cudnn_conv_totals" not in str(unchanged)
