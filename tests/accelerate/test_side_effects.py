"""What a function does beside returning arrays is kept or refused, and no tracer gets out."""

from dataclasses import dataclass
from types import SimpleNamespace

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_cudnn_conv as jcc

from ..support.cases import assert_trees_close
from .test_accelerate import BIAS, KEY, W, X, conv, exact, layer  # noqa: F401

pytestmark = pytest.mark.usefixtures("exact")
eager_and_jitted = pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
STORE = []


@dataclass(slots=True)
class Box:
    content: object


@eager_and_jitted
@pytest.mark.parametrize(
    "wrap",
    [
        Box,
        lambda y: [{"a": Box([y])}],
        lambda y: SimpleNamespace(y=y),
        lambda y: lambda: y,
        lambda y: np.fromiter([y], object),
    ],
)
def test_arrays_outside_a_pytree_are_refused(outer, wrap):
    fast = jcc.accelerate(lambda x: wrap(conv(x, W)))
    with pytest.raises(TypeError, match="not a pytree"):
        outer(lambda x: [fast(x)].clear())(X)


def test_an_object_may_carry_the_caller_s_own_tracers():
    def fn(x):
        y, box = jcc.accelerate(lambda box: (conv(box.content, W), box))(Box(x))
        return y + box.content

    assert_trees_close(jax.jit(fn)(X), conv(X, W) + X)
    assert_trees_close(jax.jvp(fn, (X,), (X,))[1], conv(X, W) + X)


def test_an_array_stored_on_the_side_is_refused():
    closed_over = {}
    for fn in (
        lambda x, box: setattr(box, "content", conv(x, W)),
        lambda x, box: closed_over.update(y=conv(x, W)),
        lambda x, box: STORE.append(conv(x, W)),
    ):
        with pytest.raises(ValueError, match="side effect"):
            jcc.accelerate(fn)(X, Box(None))
    STORE.clear()


def test_tracers_that_a_cache_keeps_are_harmless():
    call = eqx.filter_jit(lambda function, x: function(x))

    def fn(x, w):
        return call(lambda x: conv(x, w), x)

    assert_trees_close(jcc.accelerate(fn)(X, W), conv(X, W))


class Inside(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jcc.accelerate(lambda x: nn.BatchNorm(False)(nn.Conv(4, (3, 3))(x)))(x)


@eager_and_jitted
def test_linen_variables_made_or_updated_inside_are_refused(outer):
    with pytest.raises(ValueError, match="wrap the model's `apply`"):
        outer(Inside().init)(KEY, X)
    variables = {
        "params": {
            "Conv_0": {"kernel": W[..., :4], "bias": BIAS[:4]},
            "BatchNorm_0": {"scale": BIAS[:4], "bias": BIAS[:4]},
        },
        "batch_stats": {"BatchNorm_0": {"mean": BIAS[:4], "var": BIAS[:4]}},
    }
    with pytest.raises(ValueError, match="wrap the model's `apply`"):
        outer(lambda v: Inside().apply(v, X, mutable="batch_stats"))(variables)


@eager_and_jitted
def test_a_linen_method_that_only_reads_works(outer):
    class Reader(nn.Module):
        @nn.compact
        @jcc.accelerate
        def __call__(self, x):
            return nn.tanh(nn.Conv(8, (3, 3))(x))

    variables = {"params": {"Conv_0": {"kernel": W, "bias": BIAS}}}
    assert_trees_close(outer(Reader().apply)(variables, X), layer(X, W, BIAS))


@eager_and_jitted
def test_a_ref_is_read_and_written_in_order(outer):
    def fn(ref):
        y = conv(ref[...], W)
        ref[...] *= 2
        ref[...] += jax.nn.relu(y + ref[...])

    found, expected = (jax.new_ref(jnp.asarray(X)) for _ in range(2))
    outer(jcc.accelerate(fn))(found)
    fn(expected)
    assert_trees_close(found[...], expected[...])


def test_a_token_can_be_returned():
    def fn(x):
        return jax.lax.create_token(), conv(x, W)

    assert_trees_close(jax.jit(jcc.accelerate(fn))(X)[1], conv(X, W))


def test_arrays_that_jax_has_no_type_for_pass_through():
    names = np.array(["cat", "dog"])
    assert jcc.accelerate(lambda x, names: (conv(x, W), names))(X, names)[1] is names


HUGE = np.full_like(X, np.inf)
MAKE_A_NAN = {
    "convolution": lambda x: jax.nn.relu(conv(x * HUGE, 0 * W) + BIAS),
    "in_a_jit": jax.jit(lambda x: conv(x * HUGE, 0 * W)),
    "in_a_checkpoint": jax.checkpoint(lambda x: conv(x * HUGE, 0 * W)),
    "scale": lambda x: jax.nn.sigmoid(conv(x, 0 * W) * HUGE[0, 0, 0]),
    "our_call_beside_a_convolution": lambda x: (conv(x, W), jcc.conv(x * HUGE, 0 * W)),
    "accelerated_already": lambda x: (conv(x, W), jcc.accelerate(conv)(x * HUGE, 0 * W)),
}


@pytest.mark.parametrize("fn", MAKE_A_NAN.values(), ids=MAKE_A_NAN)
def test_checks_for_nan_still_see_one(fn):
    error, _ = checkify.checkify(jcc.accelerate(fn), checkify.nan_checks)(X)
    assert "nan generated" in error.get()
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jcc.accelerate(fn)(X)


def test_checkify_sees_a_nan_in_a_gradient():
    def weight_gradient(w):
        return jax.vjp(jcc.accelerate(lambda w: conv(0 * X, w)), w)[1](HUGE)

    assert "nan generated" in checkify.checkify(weight_gradient, checkify.nan_checks)(W)[0].get()


def test_checkify_finds_no_fault_where_there_is_none():
    error, y = checkify.checkify(jcc.accelerate(layer), checkify.float_checks)(X, W, BIAS)
    assert error.get() is None
    assert_trees_close(y, layer(X, W, BIAS))
