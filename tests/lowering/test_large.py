"""Tensors beyond 16- and 32-bit counts, checked in small windows that include the far end."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from ..support.cases import Case, assert_close, normal
from ..support.platforms import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@partial(jax.jit, static_argnums=(0, 1))
def pattern(shape, dtype):
    """Cheaper than random numbers, and with no period that a wrapped index could hide in."""
    total = sum(
        jax.lax.broadcasted_iota("float32", shape, axis) * (0.37 + 0.213 * axis)
        for axis in range(len(shape))
    )
    return jnp.sin(total).astype(dtype)


# It comes first, because this process keeps the memory that the other tests use.
def test_jax_holding_97_percent_of_the_memory():
    out, err = run_python(
        """
        from tests.lowering.test_large import *
        from tests.lowering.test_lowering import DENSE
        DENSE.check()
        # Tuning this would take more memory than JAX has left.
        case = Case((1, 256, 256, 64), (3, 3), 64, dtype="bfloat16")
        _, w, bias, _ = case.inputs()
        x = pattern((240, *case.x[1:]), "bfloat16")
        expected = np.tanh(case.preactivation(np.asarray(x[-1:]), w, bias))
        assert_close(case.but(activation="tanh").layer(x, w, bias)[-1:], expected, case.kind)
        print(jax.devices()[0].memory_stats()["bytes_limit"])
        """,
        XLA_PYTHON_CLIENT_PREALLOCATE="true",
        XLA_PYTHON_CLIENT_MEM_FRACTION=0.97,
        JAX_CUDNN_CONV_CACHE_DIR="",
    )
    assert int(out) > 1.25 * jax.devices()[0].memory_stats()["bytes_limit"]
    assert err.count("jax_cudnn_conv warning") == err.count("too little free GPU memory") == 1


def test_batch_above_65535():
    case = Case((2, 32, 32, 4), (16, 16), 1, 3, "VALID")
    _, w, bias, _ = case.inputs()
    x, dy = pattern((65537, 32, 32, 4), "float32"), pattern((65537, 6, 6, 1), "float32")
    y, dx, _, _ = jax.jit(case.step)(x, w, bias, dy)
    ends = np.array([0, 65536])
    expected = case.expected(np.asarray(x[ends]), w, bias, np.asarray(dy[ends]))
    assert_close(y[ends], expected[0])
    assert_close(dx[ends], expected[1])


def test_above_2_to_31_bytes():
    case = Case((1, 1, 1282, 722, 16), (1, 3, 3), 16, dtype="bfloat16")
    _, w, bias, _ = case.inputs()
    x = pattern((1, 124, 1282, 722, 16), "bfloat16")
    # With dy zero elsewhere, the weight gradient too is that of the last plane.
    last = normal(0, *case.x, dtype="bfloat16")
    y, dx, dw, dbias = jax.jit(
        lambda x: case.step(x, w, bias, jnp.zeros_like(x).at[:, -1:].set(last))
    )(x)
    expected = case.expected(np.asarray(x[:, -1:]), w, bias, last)
    case.compare((y[:, -1:], dx[:, -1:], dw, dbias), expected, last)


def test_2_to_31_elements_in_one_sample():
    x, w = pattern((1, 32, 512, 512, 256), "float32"), normal(0, 1, 32, 1, 1, 1)
    y = jcc.conv(x, w, dimension_numbers=("NCDHW", "OIDHW", "NCDHW"), precision="highest")
    for plane in (0, 256, 511):
        assert_close(
            y[0, 0, plane], np.tensordot(w.ravel(), np.float64(x[0, :, plane]), 1), scale=1
        )


def test_bias_grad_above_2_to_31_elements():
    dy = jnp.zeros((2**25 + 3, 64), "bfloat16").at[-1].set(jnp.arange(64.0, dtype="bfloat16"))
    assert jcc.bias_grad(dy).tolist() == list(range(64))


def test_no_fused_engine():
    case = Case(
        (1, 224, 224, 3), (5, 5), 32, activation="relu", padding="VALID", precision="default"
    )
    _, w, bias, _ = case.inputs()
    x = pattern((256, 224, 224, 3), "float32")
    expected = np.maximum(case.preactivation(np.asarray(x[-1:]), w, bias), 0)
    assert_close(case.layer(x, w, bias)[-1:], expected, case.kind)
