"""Compiles a layer's steps. Those in lax go to other processes, since XLA tunes one at a time."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.experimental import serialize_executable

from .layer import Layer
from .worker import Worker, WorkerError, share_out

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


def _serialised(layer: Layer, which: str) -> Any:
    return serialize_executable.serialize(compile_step(layer, "lax", which))


def _compile_in(layer: Layer, which: str, worker: Worker) -> Any:
    try:
        code, inputs, outputs = worker.call("_serialised", layer, which)
    except WorkerError as error:
        print(f"{layer.name}: lax's {which} failed in {error}"[:200], flush=True)
        return None
    with jax.enable_x64(layer.dtype == "float64"):
        return serialize_executable.deserialize_and_load(
            code, inputs, outputs, execution_devices=jax.devices()[:1]
        )


class LaxCompilers:
    def __init__(self) -> None:
        # The usual allocator would keep all that XLA's autotuner has ever used.
        environment = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
        count = min(_MAX_PROCESSES, os.cpu_count() or 1)
        self._workers = [Worker(__name__, environment) for _ in range(count)]

    def compile(self, keys: Sequence[tuple[Layer, str]]) -> list[Any]:
        """For each layer and pass. None where lax fails or its process dies."""
        return share_out([partial(_compile_in, *key) for key in keys], self._workers)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
