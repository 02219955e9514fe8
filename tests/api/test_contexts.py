"""Calls under JAX's settings and checks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jax_cudnn_conv as jcc

from ..support.cases import Case, assert_trees_close
from ..support.platforms import cuda_calls, cuda_text

CASE = Case((2, 6, 8), (3,), 8, activation="tanh")


@pytest.mark.parametrize("activation", ["identity", "tanh"])
@pytest.mark.parametrize("mapped", [False, True])
def test_float64_in_a_block_that_ends_before_the_rules_run(backend, activation, mapped):
    case = CASE.but(activation=activation)
    x, w, bias, dy = case.inputs()

    @jax.jit
    def layer(*inputs):
        with jax.enable_x64():
            return case.layer(*(a.astype(jnp.float64) for a in inputs)).astype(jnp.float32)

    by_sample = jax.vmap(lambda x, *rest: layer(x[None], *rest)[0], (0, None, None))
    y, pullback = jax.vjp(by_sample if mapped else layer, x, w, bias)
    assert_trees_close((y, *pullback(dy)), case.expected(x, w, bias, dy))


@pytest.mark.parametrize("activation", ["identity", "tanh"])
def test_checkify_sees_a_nan_from_either_pass(backend, activation):
    case = CASE.but(activation=activation)
    x, w, bias, dy = case.inputs()
    checked = checkify.checkify(case.step, checkify.nan_checks)
    assert checked(x, w, bias, dy)[0].get() is None
    assert "nan" in checked(np.full_like(x, np.inf), 0 * w, bias, dy)[0].get()
    assert "nan" in checked(0 * x, w, bias, np.full_like(dy, np.inf))[0].get()


@pytest.mark.ampere
@pytest.mark.parametrize(
    ("precision", "tf32"),
    [
        (lax.DotAlgorithmPreset.F32_F32_F32, False),
        ("BF16_BF16_F32_X6", False),
        (lax.DotAlgorithmPreset.TF32_TF32_F32, True),
        (lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float32), False),
    ],
)
def test_a_dot_algorithm_as_the_precision(precision, tf32):
    layer = partial(jcc.conv, precision=precision)
    assert ("tf32" in cuda_text(layer, *CASE.inputs()[:2])) == tf32


def test_channel_first_float64_stays_in_lax_and_says_why():
    case = CASE.but(dtype="float64", layout=("NC0", "OI0", "NC0"))
    with jax.enable_x64():
        assert cuda_calls(case.step, *case.inputs()) == {"convolution": 3}
        assert "convolution" not in cuda_calls(case.but(layout=None).step, *case.inputs())
        assert "faster in lax" in jcc.explain(case.layer, *case.inputs()[:3])[0].reason
