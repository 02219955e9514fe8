"""A whole network on a card that others have nearly filled."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

import jax
import pytest

import jax_cudnn_conv as jcc

from ..support.cases import Case, assert_trees_close, normal
from ..support.platforms import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.large]
# Window, features, stride and groups: a stem, and dense, strided, depthwise and grouped layers.
LAYERS = [(7, 64, 2, 1), (3, 64, 1, 1), (3, 128, 2, 1), (5, 128, 1, 128), (3, 256, 1, 4)]
LAYERS += [(1, 512, 1, 1), (3, 256, 2, 1), (1, 3, 1, 1)]


def loss(weights, x):
    for w, (_, _, stride, groups) in zip(weights, LAYERS):
        specs = ("NHWC", "HWIO", "NHWC")
        z = jax.lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, specs, groups)
        x = jax.nn.silu(2 * z)
    return (x**2).mean()


@contextmanager
def only_free(mebibytes):
    driver, context, held = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    size = ctypes.c_size_t(max(free.value - (mebibytes << 20), 1))
    assert driver.cuMemAlloc_v2(ctypes.byref(held), size) == 0
    yield
    assert driver.cuMemFree_v2(held) == 0


def check_network(mebibytes):
    weights, channels = [], 3
    for window, features, _, groups in LAYERS:
        layer = Case((1, 1, 1, channels), (window,) * 2, features, groups=groups)
        weights.append(layer.inputs()[1])
        channels = features
    inputs = jax.device_put((weights, normal(0, 32, 96, 96, 3)))
    ours, in_lax = (
        jax.jit(jax.grad(f)).lower(*inputs).compile() for f in (jcc.accelerate(loss), loss)
    )
    expected = jax.device_get(in_lax(*inputs))
    with only_free(mebibytes):
        assert_trees_close(jax.device_get(ours(*inputs)), expected, "bfloat16")
    entries = Path(os.environ["JAX_CUDNN_CONV_CACHE_DIR"]).glob("v1/*")
    print(sum(b"\nplan " in path.read_bytes()[:40] for path in entries))


@pytest.mark.parametrize(
    ("mebibytes", "fraction"), [(2048, 0.5), (500, 0.5), (100, 0.5), (2048, 0.98)]
)
def test_it_runs_and_stores_only_what_it_could_time(tmp_path, mebibytes, fraction):
    out, err = run_python(
        f"from tests.tuner.test_memory import *; check_network({mebibytes})",
        JAX_CUDNN_CONV_CACHE_DIR=tmp_path,
        XLA_PYTHON_CLIENT_PREALLOCATE="true",
        XLA_PYTHON_CLIENT_MEM_FRACTION=fraction,
    )
    if mebibytes <= 500:
        assert int(out) == 0
        assert err.count("too little free GPU memory") == 1
    elif fraction < 0.98:
        assert int(out) > len(LAYERS)
