"""Accuracy against float64, and what becomes of NaN and Inf."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.special import expit

import jax_cudnn_conv as jcc

from ..support import reference_steps
from ..support.cases import Case, normal
from ..support.platforms import ARCHITECTURE

FAMILIES = {
    "dense": Case((4, 14, 14, 64), (3, 3), 64),
    "narrow": Case((4, 16, 16, 16), (3, 3), 16, activation="tanh"),
    "stem": Case((4, 32, 32, 3), (7, 7), 32, 2, activation="gelu"),
    "head": Case((4, 16, 16, 32), (3, 3), 3),
    "grouped": Case((4, 12, 12, 64), (3, 3), 64, groups=16, activation="relu"),
    "depthwise": Case((4, 14, 14, 48), (3, 3), 48, groups=48, activation="silu"),
}
every_family = pytest.mark.parametrize("case", FAMILIES.values(), ids=FAMILIES)


@every_family
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("bfloat16", "default"), ("float16", "default"), ("float32", "highest")],
)
def test_error_is_at_most_twice_lax_s(backend, case, dtype, precision):
    case = case.but(dtype=dtype, precision=precision)
    inputs = case.inputs()

    def in_lax(x, w, bias):
        z = lax.conv_general_dilated(
            x,
            w,
            (case.strides,) * 2,
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=case.groups,
            precision=precision,
        )
        return getattr(jax.nn, case.activation)(z + bias)

    @jax.jit
    def lax_step(x, w, bias, dy):
        y, pullback = jax.vjp(in_lax, x, w, bias)
        return y, *pullback(dy)

    # Averaged over draws, since the bias gradient may be only a few values.
    errors = np.zeros((2, 4))
    steps = (jax.jit(case.step), lax_step)
    for seed in range(8):
        inputs = case.inputs(seed)
        expected = case.expected(*inputs)
        for total, step in zip(errors, steps):
            total += [np.sum((np.float64(a) - b) ** 2) for a, b in zip(step(*inputs), expected)]
    ours, theirs = np.sqrt(errors)
    assert (ours <= 2 * theirs).all(), f"y, dx, dw and dbias are {ours / theirs} times lax's error"


def with_preactivations(values, channels, groups, dtype):
    """Inputs of a 1x1 layer whose pre-activation is `values`, on every channel."""
    x = np.tile(np.float32(values)[None, :, None, None], (2, 1, 8, channels))
    w = np.eye(channels)[None, None] if groups == 1 else np.ones((1, 1, 1, channels))
    return jnp.asarray(x, dtype), jnp.asarray(w, dtype), jnp.zeros(channels, dtype)


@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize(("dtype", "rtol"), [("bfloat16", 2**-7), ("float32", 2e-5)])
def test_sigmoid_keeps_its_relative_accuracy_in_the_lower_tail(backend, groups, dtype, rtol):
    z = np.array([-5, -12, -20, -30, -48, -80])
    y = jcc.conv_bias_sigmoid(*with_preactivations(z, 64, groups, dtype), groups=groups)
    np.testing.assert_allclose(np.float64(y[1, :, 3, 5]), expit(z), rtol=rtol)


@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("activation", reference_steps.ACTIVATIONS)
def test_saturated_activations_stay_finite(backend, activation, dtype, groups):
    z = np.array([-200.0, 200.0])
    y, pullback = jax.vjp(
        lambda *args: jcc.conv(*args, activation=activation, groups=groups, precision="highest"),
        *with_preactivations(z, 64, groups, dtype),
    )
    dx, *rest = pullback(jnp.ones_like(y))
    for found, function in ((y, reference_steps.activate), (dx, reference_steps.slope)):
        rounded = function(activation, z).astype(found.dtype)
        np.testing.assert_allclose(np.float64(found[0, :, 0, 0]), np.float64(rounded), atol=1e-30)
    assert all(np.isfinite(np.float64(gradient)).all() for gradient in rest)


@every_family
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_values_pass_through_relu_and_stay_in_their_sample(backend, case, poison):
    case = case.but(activation="relu", dtype="bfloat16")
    x, w, bias, dy = case.inputs()
    x[1, -1, -1, 0] = poison
    with np.errstate(invalid="ignore"):
        expected = case.expected(x, w, bias, dy)[0]
    y = np.float64(jax.jit(case.layer)(x, w, bias))
    assert not np.isfinite(expected).all()
    assert not np.isfinite(y[~np.isfinite(expected)]).any()
    assert np.isfinite(y[[0, 2, 3]]).all()


@pytest.mark.parametrize("implementation", [None, pytest.param("cudnn", marks=pytest.mark.ampere)])
def test_nan_stays_in_its_depthwise_channel(backend, implementation):
    case = FAMILIES["depthwise"].but(dtype="bfloat16")
    case = case.but(implementation=None if backend == "lax" else implementation)
    x, w, bias, dy = case.inputs()
    x[1, 5, 5, 7] = np.nan
    for value in jax.jit(case.step)(x, w, bias, dy):
        poisoned = np.isnan(np.float64(value)).reshape(-1, 48).any(0)
        assert np.flatnonzero(poisoned).tolist() == [7]


@pytest.mark.parametrize("channels", [2, 8, 16, 24])
def test_nan_stays_in_its_example_under_vmap(backend, channels):
    dtype = "bfloat16" if "bfloat16" in ARCHITECTURE.tensor_cores else "float16"
    x, w = normal(0, 8, 2, 9, 9, channels, dtype=dtype), normal(1, 8, 3, 3, channels, channels)
    x[3, 0, 4, 4, 0] = np.nan

    def step(x, w):
        y, pullback = jax.vjp(lambda x, w: jcc.conv(x, w.astype(x.dtype), activation="tanh"), x, w)
        return y, *pullback(jnp.ones_like(y))

    for value in jax.jit(jax.vmap(step))(x, w):
        assert np.flatnonzero(np.isnan(np.float64(value)).reshape(8, -1).any(1)).tolist() == [3]


@pytest.mark.ampere
@pytest.mark.parametrize(
    ("setting", "precision", "tf32"),
    [
        (None, None, True),
        (None, "highest", False),
        (None, (lax.Precision.DEFAULT, lax.Precision.HIGHEST), False),
        ("highest", None, False),
        ("float32", None, False),
        ("F32_F32_F32", None, False),
        ("tensorfloat32", None, True),
        ("highest", "default", True),
    ],
)
def test_precision_decides_tf32(setting, precision, tf32):
    x, w = normal(0, 2, 8, 8, 64), normal(1, 3, 3, 64, 64)
    with jax.default_matmul_precision(setting):
        traced = jax.jit(jax.grad(lambda x: jcc.conv(x, w, precision=precision).sum())).trace(x)
    assert ("tf32" in traced.lower(lowering_platforms=("cuda",)).as_text()) == tf32
