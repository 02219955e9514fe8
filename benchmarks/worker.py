"""A process that runs functions on request, and whose errors, crashes and hangs stay its own."""

import importlib
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

_PATIENCE_SECONDS = 600


class WorkerError(Exception):
    def __init__(self, worker: "Worker", message: str) -> None:
        super().__init__(message)
        self.worker = worker


def _serve(connection: Connection, module: str, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    while True:
        try:
            function, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send((getattr(importlib.import_module(module), function)(*args), None))
        except Exception as error:
            traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {error}"))


class Worker:
    """Calls the functions of `module`, which the caller need not import.

    A CUDA error outlasts the call that made it, so after any failure the next call gets a new
    process.
    """

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._arguments = (module, environment or {})
        self._running: tuple[Any, Connection] | None = None
        self._one_call = threading.Lock()

    def call(self, function: str, *args: Any, seconds: float = _PATIENCE_SECONDS) -> Any:
        with self._one_call:
            process, connection = self._running = self._running or self._start()
            try:
                connection.send((function, args))
                answered = connection.poll(seconds)
                result, failure = connection.recv() if answered else (None, "out of time")
            except (EOFError, OSError):
                process.join(5)
                failure = f"the process ended with code {process.exitcode}"
            if failure:
                self.close()
                raise WorkerError(self, f"{function}: {failure}")
            return result

    def _start(self) -> tuple[Any, Connection]:
        context = multiprocessing.get_context("spawn")
        near, far = context.Pipe()
        process = context.Process(target=_serve, args=(far, *self._arguments))
        process.start()
        far.close()
        return process, near

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].join()


def share_out(tasks: Sequence[Callable[[Worker], Any]], workers: Sequence[Worker]) -> list[Any]:
    """Runs the tasks in order, each with a worker that is free, and gives their results."""
    free: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        free.put(worker)

    def run(task: Callable[[Worker], Any]) -> Any:
        worker = free.get()
        try:
            return task(worker)
        finally:
            free.put(worker)

    with ThreadPoolExecutor(len(workers)) as pool:
        return list(pool.map(run, tasks))
