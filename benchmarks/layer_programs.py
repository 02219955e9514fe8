"""Compiles a layer's steps. Those in lax go to other processes, since XLA tunes one at a time."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import jax
from jax.experimental import serialize_executable

from .layer import Layer
from .worker import Worker, WorkerError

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


class LaxCompilers:
    def __init__(self) -> None:
        self._count = min(_MAX_PROCESSES, os.cpu_count() or 1)
        self._free: SimpleQueue[Worker] = SimpleQueue()
        for _ in range(self._count):
            # The usual allocator would keep all that XLA's autotuner has ever used.
            self._free.put(Worker(__name__, {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}))

    def compile(self, keys: Sequence[tuple[Layer, str]]) -> list[Any]:
        """For each layer and pass. None where lax fails, as it can by crashing in cuDNN."""
        with ThreadPoolExecutor(self._count) as pool:
            return list(pool.map(lambda key: self._compile(*key), keys))

    def close(self) -> None:
        for _ in range(self._count):
            self._free.get().close()

    def _compile(self, layer: Layer, which: str) -> Any:
        worker = self._free.get()
        try:
            code, inputs, outputs = worker.call("_serialised", layer, which)
        except WorkerError as error:
            print(f"{layer.name}: lax's {which} failed in {error}"[:200], flush=True)
            return None
        finally:
            self._free.put(worker)
        with jax.enable_x64(layer.dtype == "float64"):
            return serialize_executable.deserialize_and_load(
                code, inputs, outputs, execution_devices=jax.devices()[:1]
            )
