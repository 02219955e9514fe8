"""Tuning and CUDA graph captures in one thread, beside the work of others."""

import ctypes
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import jax
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime import native

from ..support.cases import Case, assert_trees_close
from ..support.platforms import cuda_text, problems_in

pytestmark = [pytest.mark.gpu, pytest.mark.ampere]

# Kinds of layer that cuDNN may spread over streams of its own. With one handle for all threads, or
# with a tuner that captures, these tests fail or crash in the driver.
SPREAD = {
    "grouped": Case((4, 20, 20, 96), (3, 3), 192, groups=2, dtype="bfloat16"),
    "strided": Case((4, 20, 20, 64), (5, 5), 64, 2, dtype="bfloat16"),
    "float32": Case((4, 20, 20, 96), (5, 5), 96, groups=4),
}
CAPTURED = {"xla_gpu_graph_min_graph_size": 1}
NOT_CAPTURED = {"xla_gpu_enable_command_buffer": ""}


@contextmanager
def repeating(*jobs):
    """Repeats each job in a thread of its own until the block ends."""
    done = threading.Event()

    def repeat(job):
        job()
        while not done.is_set():
            job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        threads = [pool.submit(repeat, job) for job in jobs]
        try:
            yield
        finally:
            done.set()
        for thread in threads:
            thread.result()


def problem_of(case, op):
    problems = problems_in(cuda_text(case.step, *case.inputs()))
    return next(problem for problem in problems if json.loads(problem)["op"] == op)


def right_engines(problem):
    return sorted(name for name, _, fault in native().survey(problem, "cudnn:") if not fault)


def check_on_each(copies, expected, kind, step):
    for found in [step(*inputs) for inputs in copies][::8]:
        assert_trees_close(found, expected, kind)


def test_the_device_can_be_synchronised_while_engines_are_timed():
    problem = problem_of(SPREAD["grouped"], "fprop")
    engines = right_engines(problem)
    assert engines
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0

    def synchronise():
        assert driver.cuCtxSetCurrent(context) == 0
        assert driver.cuCtxSynchronize() == 0

    with repeating(synchronise):
        for _ in range(5):
            assert right_engines(problem) == engines


@pytest.mark.parametrize("case", SPREAD.values(), ids=SPREAD)
@pytest.mark.parametrize("op", ["fprop", "dgrad"])
def test_engines_are_captured_while_other_threads_launch_them(case, op):
    case = case.but(implementation="cudnn")
    engines = right_engines(problem_of(case, op))
    assert engines
    # XLA captures again when the buffers are at addresses that it does not remember.
    copies = [jax.device_put(case.inputs()) for _ in range(40)]
    for name in engines[:4]:
        with jcc.options(engines={op: name}):
            lowered = jax.jit(case.step).lower(*copies[0])
        captured, launched = lowered.compile(CAPTURED), lowered.compile(NOT_CAPTURED)
        expected = jax.device_get(launched(*copies[0]))

        check = partial(check_on_each, copies, expected, case.kind)
        with repeating(*(partial(check, step) for step in (launched, launched, captured))):
            for _ in range(3):
                check(captured)
