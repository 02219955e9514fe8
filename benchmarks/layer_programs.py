"""Compiles a layer's steps. Those in lax go to other processes, since XLA tunes one at a time."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
from jax.experimental import serialize_executable

from .layer import Layer

# Different inputs in one call hide the dispatch and keep the data out of L2.
SETS = 4
_MAX_PROCESSES = 12


def compile_step(layer: Layer, contender: str, which: str) -> Any:
    step = layer.step(contender, which)
    with jax.enable_x64(layer.dtype == "float64"):
        return (
            jax.jit(lambda sets: [step(*one) for one in sets])
            .lower([layer.types()] * SETS)
            .compile()
        )


def _free_memory_at_once() -> None:
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"


def _serialised(key: tuple[Layer, str]) -> Any:
    return serialize_executable.serialize(compile_step(key[0], "lax", key[1]))


class LaxCompilers:
    def __init__(self) -> None:
        count, context = (
            min(_MAX_PROCESSES, os.cpu_count() or 1),
            multiprocessing.get_context("spawn"),
        )
        self._pool = ProcessPoolExecutor(count, context, _free_memory_at_once)

    def compile(self, keys: Sequence[tuple[Layer, str]]) -> Iterator[Any]:
        """For each layer and pass."""
        for (layer, _), (code, inputs, outputs) in zip(keys, self._pool.map(_serialised, keys)):
            with jax.enable_x64(layer.dtype == "float64"):
                program = serialize_executable.deserialize_and_load(
                    code, inputs, outputs, execution_devices=jax.devices()[:1]
                )
            yield program
