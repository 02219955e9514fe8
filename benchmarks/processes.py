"""Compares a step with lax's in fresh processes, so that first calls are really the first."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil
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


def _batches(names: list[str], size: int) -> list[list[str]]:
    return [names[first : first + size] for first in range(0, len(names), size)]


def _side_by_side(group: Mapping[str, Mapping[str, Contender]]) -> Iterator[Comparison]:
    def first_calls(role: str) -> list[tuple[float, int]]:
        with ThreadPoolExecutor(len(group)) as pool:
            return list(pool.map(lambda roles: roles[role].first_call(), group.values()))

    for (name, roles), cold, warm, lax in zip(group.items(), *map(first_calls, _ROLES)):
        yield Comparison(
            name,
            {"cold": cold[0], "warm": warm[0], "lax": lax[0]},
            {"ours": warm[1], "lax": lax[1]},
            roles["warm"],
            roles["lax"],
        )
        for contender in roles.values():
            contender.close()


def comparisons(builders: Mapping[str, Builder], jobs: int = 1) -> Iterator[Comparison]:
    """Makes the first calls of `jobs` builders side by side, one role at a time.

    Processes start about one for each core at a time, and never while anything is timed.
    """
    at_once = jobs * ceil((os.cpu_count() or 1) / len(_ROLES) / jobs)
    with tempfile.TemporaryDirectory() as root:
        for names in _batches(list(builders), at_once):
            started = {
                name: {
                    role: Contender(builders[name], contender, f"{root}/{name}")
                    for role, contender in _ROLES.items()
                }
                for name in names
            }
            for roles in started.values():
                for contender in roles.values():
                    contender.ready.result()
            for group in _batches(names, jobs):
                yield from _side_by_side({name: started[name] for name in group})


def host_noise(shape: tuple[int, ...], dtype: Any, seed: int, scale: float = 1) -> np.ndarray:
    """Made on the host, so that no program has run on the GPU before the first call."""
    pool = scale * np.random.default_rng(seed).standard_normal(1_000_003, np.float32)
    return np.resize(pool.astype(dtype), shape)
