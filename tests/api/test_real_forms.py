"""Complex and 8-bit integer convolutions, which run as real ones on a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jax_cudnn_conv as jcc

from ..support.cases import Case, assert_close, normal, random_case
from ..support.meshes import mesh_of, place, run
from ..support.platforms import cuda_calls

LAST = ("NHWC", "HWIO", "NHWC")


def complex_normal(seed, *shape):
    return normal([seed, 0], *shape) + 1j * normal([seed, 1], *shape)


def in_lax(x, w, **keywords):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=LAST, **keywords)


def step(fn, dy, *inputs):
    y, pullback = jax.vjp(fn, *inputs)
    return y, *pullback(dy)


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 9, 8, 2), (3, 3), 8, 2),
        Case((2, 12, 3), (4,), 5, 2, transposed=True),
        Case((2, 6, 7, 4), (3, 3), 4, modes=("wrap", "reflect")),
    ],
)
def test_complex_values_and_gradients(backend, case):
    case = case.but(activation="identity", precision="default")
    x, w, bias, dy = (complex_normal(i, *a.shape) for i, a in enumerate(case.inputs()))
    conv = case.convolution()
    forward, backward = (conv.dgrad, conv.fprop) if case.transposed else (conv.fprop, conv.dgrad)

    def product(f, a, b):
        return f(a.real, b.real) - f(a.imag, b.imag) + 1j * (f(a.real, b.imag) + f(a.imag, b.real))

    dw = product(conv.wgrad, *((dy, x) if case.transposed else (x, dy)))
    dbias = dy.sum(tuple(range(dy.ndim - 1)))
    expected = product(forward, x, w) + bias, product(backward, dy, w), dw, dbias
    for found, wanted in zip(jax.jit(case.step)(x, w, bias, dy), expected, strict=True):
        assert found.dtype == jnp.complex64
        assert_close([found.real, found.imag], [wanted.real, wanted.imag], "tf32")


@pytest.mark.ampere
@pytest.mark.parametrize(
    ("channels", "keywords", "ours"),
    [
        (2, {}, True),
        (128, {}, False),
        (2, {"precision": "highest"}, False),
        (2, {"feature_group_count": 2}, False),
    ],
)
def test_accelerate_takes_only_narrow_complex_layers(channels, keywords, ours):
    x = complex_normal(0, 2, 8, 8, channels)
    w = complex_normal(1, 3, 3, channels // keywords.get("feature_group_count", 1), channels)
    fn = partial(step, jcc.accelerate(partial(in_lax, **keywords)))
    assert ("convolution" not in cuda_calls(fn, x, x, w)) == ours
    assert {row.reason for row in jcc.plan("H100", fn, x, x, w)} == {
        None if ours else "cuDNN does not take complex64"
    }


def extremes(seed, dtype, *shape):
    """Large and odd, so that sums beyond 2^24 would lose their last bits."""
    limits = np.iinfo(dtype)
    values = limits.max - 2 * np.random.default_rng(seed).integers(4, size=shape)
    values[..., 0] = limits.min
    return values.astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "channels", "calls"),
    [("int8", 4, 1), ("int8", 113, 1), ("int8", 256, 2), ("uint8", 28, 1), ("uint8", 1024, 4)],
)
def test_integer_sums_are_exact(backend, dtype, channels, calls):
    x, w = extremes(0, dtype, 2, 5, 5, channels), extremes(1, dtype, 3, 3, channels, 8)
    fn = jcc.accelerate(partial(in_lax, preferred_element_type=jnp.int32))
    exact = Case(x.shape, (3, 3), 8).linear(x, w).astype(np.int32)
    np.testing.assert_array_equal(jax.jit(fn)(x, w), exact, strict=True)
    assert cuda_calls(fn, x, w) == {"fprop": calls}


@pytest.mark.parametrize("seed", range(12))
def test_each_pass_of_integers(backend, seed):
    rng = np.random.default_rng(seed)
    case = random_case(rng)
    crops = not isinstance(case.padding, str) and np.min(case.padding) < 0
    modes = rng.choice(["constant", "reflect", "wrap"][: 1 if crops else 3], case.rank).tolist()
    case = case.but(transposed=False, activation="identity", modes=tuple(modes))
    # lax has no other integers on a GPU.
    dtype = "int32" if backend == "lax" and seed % 2 else "int8"
    x, w, _, dy = (rng.integers(-128, 128, np.shape(a), dtype) for a in case.inputs())
    keywords = {name: getattr(case, name) for name in ("strides", "padding", "dilation", "groups")}
    keywords |= {
        "padding_mode": modes,
        "preferred_element_type": "int32" if dtype == "int8" else None,
    }
    conv = case.convolution()
    for found, exact in (
        (jcc.conv(x, w, **keywords), conv.fprop(x, w)),
        (jcc.conv_dgrad(dy, w, x.shape, **keywords), conv.dgrad(dy, w)),
        (jcc.conv_wgrad(x, dy, w.shape, **keywords), conv.wgrad(x, dy)),
    ):
        np.testing.assert_array_equal(found, exact.astype(np.int32), strict=True)


def test_integer_sums_too_long_for_digits(backend):
    x, dy = extremes(0, "int8", 1, 2**17 + 1, 2), extremes(1, "int8", 1, 2**17 + 1, 2)
    exact = np.einsum("npc,npk->ck", np.int64(x), np.int64(dy))[None].astype(np.int32)
    found = jcc.conv_wgrad(x, dy, (1, 2, 2), preferred_element_type=jnp.int32)
    np.testing.assert_array_equal(found, exact, strict=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_int32_bias_and_relu(backend, transposed):
    case = Case((2, 6, 6, 8), (3, 3), 8, 2, activation="relu", transposed=transposed)
    x, w = extremes(0, "int8", *case.x), extremes(1, "int8", 3, 3, 8, 8)
    bias = np.int32(1000 * np.arange(-4, 4))
    exact = np.maximum(case.preactivation(x, w, bias), 0).astype(np.int32)
    np.testing.assert_array_equal(case.layer(x, w, bias), exact, strict=True)


@pytest.mark.parametrize(
    ("after", "stays"),
    [
        (lambda y: y.reshape(2, -1).astype(jnp.float32), True),
        (lambda y: jnp.clip(y, -128, 127).astype(jnp.int8), True),
        (lambda y: jnp.clip(y, -127, 127).astype(jnp.int8), False),
        (lambda y: y.astype(jnp.bfloat16), False),
        (lambda y: (y + 1).astype(jnp.float32), False),
    ],
)
def test_accelerate_leaves_to_lax_what_its_integer_engines_take(after, stays):
    x, w = extremes(0, "int8", 2, 5, 5, 4), extremes(1, "int8", 3, 3, 4, 8)
    fn = jcc.accelerate(lambda x, w: after(in_lax(x, w, preferred_element_type=jnp.int32)))
    assert cuda_calls(fn, x, w) == {"convolution" if stays else "fprop": 1}
    (row,) = jcc.plan("H100", fn, x, w)
    assert ("has integer engines in lax" in (row.reason or "")) == stays


def test_an_int32_result_would_drop_a_float_bias():
    x = np.ones((1, 4, 1), np.int8)
    with pytest.raises(TypeError, match="must be a floating-point dtype"):
        jcc.conv(x, x[:, :1], np.float32([0.5]), preferred_element_type=jnp.int32)


@pytest.mark.parametrize("spec", [P("data"), P(None, "data")], ids=["batch", "rows"])
def test_sharded_integers(cpu_custom_calls, spec):
    x, w = extremes(0, "int8", 4, 8, 4, 8), extremes(1, "int8", 3, 3, 8, 8)
    inputs = place(mesh_of(AxisType.Auto), [x, w], [spec, P()])
    found = run(partial(jcc.conv, preferred_element_type=jnp.int32), inputs)
    np.testing.assert_array_equal(found.results, Case(x.shape, (3, 3), 8).linear(x, w))
    assert found.calls
    assert "all-gather" not in found.kinds
