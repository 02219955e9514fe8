"""Times a step's first call in fresh processes, so that it is really the first."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

# Takes "ours" or "lax", and returns a function and its inputs on the host. It must be picklable.
Builder = Callable[[str], tuple[Callable[..., Any], Any]]

_ROLES = {"cold": "ours", "warm": "ours", "lax": "lax"}

_state: dict[str, Any] = {}


def _prepare(build: Builder, contender: str, cache: str) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_CUDNN_CONV_CACHE_DIR"] = cache
    os.environ["CUDA_CACHE_PATH"] = f"{cache}/driver_{contender}"
    jax.config.update("jax_enable_compilation_cache", False)
    _state["function"], inputs = build(contender)
    _state["inputs"] = jax.block_until_ready(jax.device_put(inputs))


def _first_call() -> float:
    start = time.perf_counter()
    step = jax.jit(_state["function"]).lower(*_state["inputs"]).compile()
    jax.block_until_ready(step(*_state["inputs"]))
    return time.perf_counter() - start


def first_calls(build: Builder) -> dict[str, float]:
    """Seconds to trace, compile and run: ours with a "cold" and a "warm" cache, and "lax"."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
        pools = {role: stack.enter_context(ProcessPoolExecutor(1, context)) for role in _ROLES}
        for ready in [pools[role].submit(_prepare, build, _ROLES[role], cache) for role in pools]:
            ready.result()
        return {role: pool.submit(_first_call).result() for role, pool in pools.items()}


def host_noise(shape: tuple[int, ...], dtype: Any, seed: int) -> np.ndarray:
    """Made on the host, so that no program has run on the GPU before the first call."""
    pool = np.random.default_rng(seed).standard_normal(1_000_003, np.float32)
    return np.resize(pool.astype(dtype), shape)
