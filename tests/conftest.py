import os
import tempfile
from contextlib import nullcontext

# Several test processes share one GPU, and none of them touches the user's own cache.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "JAX_CUDNN_CONV_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jax_cudnn_conv_tests")
    os.environ["JAX_CUDNN_CONV_CACHE_DIR"] = _cache.name
# The references multiply small matrices, for which BLAS's threads only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# XLA's older emitters for the CPU compile in half the time.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
)

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)

from .support import stand_in, subsets  # noqa: E402
from .support.platforms import ARCHITECTURE, ON_GPU  # noqa: E402

# Optimising XLA's code for the CPU would double the suite's time. Child processes skip it too.
if not ON_GPU:
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail tests that would be skipped")
    parser.addoption("--large", action="store_true", help="run only the tests that fill a GPU")


def suits_the_card(item):
    suits = {"ampere": ARCHITECTURE.capability >= 80, "hopper": ARCHITECTURE.tma_and_wgmma}
    return all(suits.get(marker.name, True) for marker in item.iter_markers())


@pytest.hookimpl(tryfirst=True)  # Before -m reads the markers.
def pytest_collection_modifyitems(config, items):
    for marker, strides in subsets.STRIDES.items():
        for item in subsets.choose(items, strides):
            item.add_marker(marker)
    large = config.getoption("--large")
    wanted = {
        item: bool(item.get_closest_marker("large")) == large and suits_the_card(item)
        for item in items
    }
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = filter(wanted.get, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs an NVIDIA GPU")


def failing_a_skip(report, config):
    if report.skipped and config.getoption("--require-gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --require-gpu: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failing_a_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return failing_a_skip((yield), collector.config)


@pytest.fixture(scope="module", params=["gpu"] if ON_GPU else ["lax", "stand_in"])
def backend(request):
    """Without a GPU, tests run through lax and again through the GPU's lowering."""
    if request.param == "stand_in":
        with stand_in.installed():
            yield request.param
    else:
        yield request.param


# These two end with their test. Kept for a module, they would move its later tests to exact
# products, or off the GPU.
@pytest.fixture
def gpu_lowering():
    """On the GPU if there is one, and with exact products."""
    with nullcontext() if ON_GPU else stand_in.installed(), jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def cpu_custom_calls():
    """The GPU's lowering on CPU devices, whether or not there is a GPU."""
    with stand_in.installed(), jax.default_device(jax.devices("cpu")[0]):
        yield
