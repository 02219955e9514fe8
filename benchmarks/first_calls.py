"""Times a step's first call in fresh processes, so that it is really the first."""

import os
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import jax
import numpy as np

from .worker import Worker

# Takes "ours" or "lax", and returns a jitted function and its inputs. It must be picklable.
Builder = Callable[[str], tuple[Any, Any]]

# In the order of their calls: "warm" finds what "cold" has stored.
ROLES = {"cold": "ours", "warm": "ours", "lax": "lax"}

_state: dict[str, Any] = {}


class Seconds(NamedTuple):
    lowering: float  # With the tracing.
    compiling: float
    running: float  # With our tuning.


def _prepare(build: Builder, contender: str, cores: Collection[int] | None) -> None:
    if cores:
        os.sched_setaffinity(0, cores)  # Before JAX starts its threads, which inherit it.
    jax.config.update("jax_enable_compilation_cache", False)
    _state["step"], inputs = build(contender)
    _state["inputs"] = jax.block_until_ready(jax.device_put(inputs))


def _first_call() -> Seconds:
    start = time.perf_counter()
    lowered = _state["step"].lower(*_state["inputs"])
    after_lowering = time.perf_counter()
    step = lowered.compile()
    after_compiling = time.perf_counter()
    jax.block_until_ready(step(*_state["inputs"]))
    return Seconds(*np.diff([start, after_lowering, after_compiling, time.perf_counter()]).tolist())


def _environment(role: str, cache: str) -> dict[str, str]:
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_CUDNN_CONV_CACHE_DIR": cache,
        "CUDA_CACHE_PATH": f"{cache}/driver_{ROLES[role]}",
    }


def first_calls(build: Builder, cores: Collection[int] | None = None) -> dict[str, Seconds]:
    """For each of the ROLES, on these cores if any are given."""
    with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
        workers = {
            role: stack.enter_context(closing(Worker(__name__, _environment(role, cache))))
            for role in ROLES
        }

        def prepare(role: str) -> None:
            workers[role].call("_prepare", build, ROLES[role], cores)

        def call(role: str) -> Seconds:
            with closing(workers[role]) as worker:
                return worker.call("_first_call")

        with ThreadPoolExecutor(len(ROLES)) as pool:
            list(pool.map(prepare, ROLES))
        return {role: call(role) for role in ROLES}


def host_noise(shape: tuple[int, ...], dtype: Any, seed: int) -> np.ndarray:
    """Made on the host, so that no program has run on the GPU before the first call."""
    pool = np.random.default_rng(seed).standard_normal(1_000_003, np.float32)
    return np.resize(pool.astype(dtype), shape)
