"""Inputs that have broken other GPU convolutions."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._lowering import slicing

from ..support.cases import Case, assert_close, normal
from ..support.platforms import ON_GPU, cuda_calls

NCHW = ("NCHW", "OIHW", "NCHW")
conv_nchw = partial(jcc.conv, dimension_numbers=NCHW, padding="VALID")


def test_stride_above_the_window(backend):
    x, w = np.float32(np.arange(1, 9)).reshape(1, 2, 2, 2), np.float32([1, 2]).reshape(1, 2, 1, 1)
    y, dx = jax.value_and_grad(lambda x: conv_nchw(x, w, strides=2).sum())(x)
    assert y == 11
    assert dx.ravel().tolist() == [1, 0, 0, 0, 2, 0, 0, 0]


def test_empty_batch(backend):
    x, w, bias = np.ones((0, 3, 3, 3), "f4"), np.ones((3, 3, 3, 3), "f4"), np.ones(3, "f4")
    y, pullback = jax.vjp(partial(conv_nchw, activation="sigmoid"), x, w, bias)
    dx, dw, dbias = pullback(y)
    assert (y.shape, dx.shape) == ((0, 3, 1, 1), x.shape)
    np.testing.assert_array_equal(dw, np.zeros_like(w), strict=True)
    np.testing.assert_array_equal(dbias, np.zeros_like(bias), strict=True)


def test_empty_spatial_axis(backend):
    y = conv_nchw(np.ones((2, 32, 0, 5), "f4"), np.ones((32, 32, 2, 2), "f4"), padding=1)
    np.testing.assert_array_equal(y, np.zeros((2, 32, 1, 6), "f4"), strict=True)


def test_negative_padding(backend):
    x = normal(0, 1, 15, 6, 8)
    y = jcc.conv(
        x, np.eye(8, dtype="f4")[None, None], padding=((0, 0), (-5, 1)), precision="highest"
    )
    np.testing.assert_array_equal(y, np.concatenate([x[:, :, 5:], np.zeros_like(x[:, :, :1])], 2))


def test_padding_that_removes_everything_is_an_error():
    with pytest.raises(ValueError, match="padding must remove no more"):
        conv_nchw(
            np.ones((1, 1, 2, 3), "f4"), np.ones((1, 1, 2, 2), "f4"), padding=((5, 16), (-5, 1))
        )


def test_half_precision_sums(backend):
    x, w = jnp.ones((1, 1, 80, 80), "bfloat16"), jnp.ones((1, 1, 3, 3), "bfloat16")
    dbias = jax.grad(lambda b: conv_nchw(x, w, b, strides=2, padding=1).sum())(
        jnp.zeros(1, x.dtype)
    )
    assert dbias.tolist() == [1600]


ONE_SIDED = Case((1, 100, 100, 8), (3, 3), 8, padding=((0, 1), (0, 0)))
CASES = {
    "one_sided_padding": ONE_SIDED,
    "one_sided_padding_in_tf32": ONE_SIDED.but(precision="default"),
    "no_engine_offered": Case((2, 16, 4), (3,), 16, 2, dilation=2, dtype="bfloat16"),
    "window_above_the_input": Case((2, 3, 9, 8), (5, 3), 8, padding="VALID"),
    "no_channels": Case((2, 5, 5, 0), (3, 3), 4),
    "no_features": Case((2, 5, 5, 4), (3, 3), 0),
    "only_padding_is_met": Case((2, 2, 8), (1,), 8, 5, padding=((3, 3),)),
    "crop_then_pad": Case((2, 4, 8), (2,), 8, padding=((-4, 6),)),
    "padding_beyond_the_window": Case(
        (2, 5, 4, 16), (3, 1), 16, padding=((7, 4), (2, 3)), dtype="float16"
    ),
    "padding_beyond_the_window_on_one_side": Case(
        (4, 7, 6, 8), (3, 3), 8, padding=((3, 1), (2, 2))
    ),
    "dilation_beyond_the_input": Case((2, 20, 16), (3,), 16, dilation=4096, padding="CAUSAL"),
    "huge_stride": Case((2, 40, 16), (3,), 16, 1000, dtype="bfloat16"),
    "all_sizes_one": Case((1, 1, 1, 1, 1), (1, 1, 1), 1),
    "transposed_with_holes": Case((2, 4, 3, 16), (1, 2), 16, 3, transposed=True, dtype="bfloat16"),
    "transposed_beyond_the_window": Case((2, 4, 8), (2,), 8, 2, ((-3, -2),), transposed=True),
    "greedy_engine": Case((1, 168, 64, 128), (3, 3), 128, dtype="float16"),
    # On a CPU, lax takes minutes over the zeros in the dgrad of the whole image.
    "slow_candidate": Case((1, *[224 if ON_GPU else 32] * 2, 3), (16, 16), 768, 16, "VALID"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_awkward_geometry(backend, case):
    case.check()


@pytest.mark.parametrize("donate", [(), (0,)])
def test_input_used_twice(backend, donate):
    case = Case((4, 12, 12, 16), (3, 3), 16, activation="identity", bias=False)
    x, w, _, _ = case.inputs()
    residual = jax.jit(lambda x, w: case.layer(x, w, None) + x, donate_argnums=donate)
    assert_close(residual(jnp.array(x), w), case.preactivation(x, w, None) + x)


def test_eight_threads_share_a_function(backend):
    case = Case((4, 11, 13, 24), (3, 3), 24, dtype="bfloat16", activation="silu")
    step, sets = jax.jit(case.step), [case.inputs(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        runs = list(
            pool.map(lambda inputs: [jax.device_get(step(*inputs)) for _ in range(10)], sets)
        )
    for inputs, results in zip(sets, runs):
        for found in results:
            case.compare(found, case.expected(*inputs), inputs[3])


@pytest.mark.parametrize(
    "case",
    [
        Case((6, 8, 8, 8), (3, 3), 8),
        Case((67, 8, 8), (3,), 8, activation="silu"),
        Case((1, 21, 13, 8), (3, 2), 8, (2, 1), ((2, 0), (-1, 3)), (1, 3)),
        Case((1, 9, 10, 8), (3, 3), 8, 2, transposed=True, activation="gelu"),
        Case((1, 12, 11, 8), (3, 3), 8, groups=8),
    ],
)
def test_tensors_above_the_size_limit_are_split(backend, monkeypatch, case):
    monkeypatch.setattr(slicing, "MAX_BYTES", 2400)
    jax.clear_caches()
    case.check()
    jax.clear_caches()


def test_copies_above_the_size_limit_are_split(backend, monkeypatch):
    monkeypatch.setattr(slicing, "MAX_BYTES", 1000)
    case = Case((1, 10, 8), (3,), 8)
    x, w, bias = normal(0, 67, 1, 10, 8), normal(1, 67, 3, 8, 8), normal(2, 67, 8)
    assert cuda_calls(jax.vmap(case.layer), x, w, bias)["fprop"] > 1
    expected = [case.but(activation="identity").preactivation(*one) for one in zip(x, w, bias)]
    assert_close(jax.vmap(case.but(activation="identity").layer)(x, w, bias), expected)


def test_weights_beyond_the_limit_are_refused():
    x, w = (jax.ShapeDtypeStruct(s, "float32") for s in ((1, 4, 2**15), (1, 2**15, 2**14)))
    with pytest.raises(ValueError, match="2 GiB or more"):
        jax.eval_shape(jcc.conv, x, w)
