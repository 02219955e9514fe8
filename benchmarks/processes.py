"""Compares a step with lax's in fresh processes, so that first calls are really the first."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .timing import interleaved, jax_timer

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


def _first_call() -> tuple[float, int]:
    start = time.perf_counter()
    _state["step"] = jax.jit(_state["function"]).lower(*_state["inputs"]).compile()
    jax.block_until_ready(_state["step"](*_state["inputs"]))
    return time.perf_counter() - start, _state["step"].memory_analysis().temp_size_in_bytes


def _with_step(function: Callable[..., Any], *args: Any) -> Any:
    return function(_state["step"], _state["inputs"], *args)


def _time(step: Callable[..., Any], inputs: Any, calls: int) -> float:
    return jax_timer(step, *inputs)(calls)


class Contender:
    def __init__(self, build: Builder, name: str, cache: str) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.ready = self._process.submit(_prepare, build, name, cache)

    def first_call(self) -> tuple[float, int]:
        """Seconds to trace, compile and run, and the step's temporary bytes."""
        return self._process.submit(_first_call).result()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs `function(step, inputs, *args)` in the process."""
        return self._process.submit(_with_step, function, *args).result()

    def close(self) -> None:
        self._process.shutdown(wait=False)


@dataclass(frozen=True)
class Comparison:
    name: str
    first_call: dict[str, float]  # Seconds: ours with a "cold" and a "warm" cache, and "lax".
    temporary_bytes: dict[str, int]
    ours: Contender
    lax: Contender

    def microseconds(self) -> dict[str, float]:
        return interleaved(
            {
                "ours": lambda calls: self.ours.call(_time, calls),
                "lax": lambda calls: self.lax.call(_time, calls),
            }
        )


def comparisons(builders: Mapping[str, Builder], jobs: int = 1) -> Iterator[Comparison]:
    """Makes the first calls of `jobs` builders side by side, one role at a time.

    The next ones' processes start meanwhile, and are idle again before anything is yielded.
    """
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(jobs) as pool:

        def start(names: list[str]) -> dict[tuple[str, str], Contender]:
            return {
                (name, role): Contender(builders[name], contender, f"{root}/{name}")
                for name in names
                for role, contender in _ROLES.items()
            }

        def wait_for(processes: dict[tuple[str, str], Contender]) -> None:
            for contender in processes.values():
                contender.ready.result()

        waiting = list(builders)
        coming = start(waiting[:jobs])
        while waiting:
            names, waiting, group = waiting[:jobs], waiting[jobs:], coming
            wait_for(group)
            coming, first = start(waiting[:jobs]), {}
            for role in _ROLES:
                calls = pool.map(Contender.first_call, [group[name, role] for name in names])
                first[role] = dict(zip(names, calls))
                for name in names if role == "cold" else ():
                    group[name, role].close()
            wait_for(coming)
            for name in names:
                yield Comparison(
                    name,
                    {role: first[role][name][0] for role in _ROLES},
                    {"ours": first["warm"][name][1], "lax": first["lax"][name][1]},
                    group[name, "warm"],
                    group[name, "lax"],
                )
            for contender in group.values():
                contender.close()


def host_noise(shape: tuple[int, ...], dtype: Any, seed: int, scale: float = 1) -> np.ndarray:
    """Made on the host, so that no program has run on the GPU before the first call."""
    pool = scale * np.random.default_rng(seed).standard_normal(1_000_003, np.float32)
    return np.resize(pool.astype(dtype), shape)
