"""The order of a run: compile side by side, then give the GPU to one process at a time."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..timing import interleaved
from ..worker import Worker, WorkerError, share_out
from .contenders import can_run
from .record import Record, best_lax

_SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# The usual allocator would keep all that XLA's autotuner has ever used.
_COMPILING = _SHARED_GPU | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_INPUT_MAKERS = 3
_SAMPLE_SECONDS = 0.03


class Race:
    def __init__(
        self,
        networks: Sequence[str],
        contenders: Sequence[str],
        record: Record,
        folder: Path,
        scratch: Path,
        choice: str = "tuned",
    ) -> None:
        self._choice = choice
        self._networks, self._contenders, self._record = networks, contenders, record
        self._folder, self._scratch, self._tiny = folder, scratch, record.tiny
        self._start = self._deadline = time.monotonic()
        self._workers: list[Worker] = []
        self._jax_runners = {
            name: self._worker("jax_runner", _SHARED_GPU) for name in contenders if name != "torch"
        }
        # For each network and contender that has compiled.
        self._runners: dict[tuple[str, str], Worker] = {}
        self._programs: dict[tuple[str, str], Path] = {}

    def run(self, jobs: int, compile_seconds: float) -> None:
        self._deadline = self._start + compile_seconds
        try:
            self._compile(jobs)
            for network in self._networks:
                self._time(network)
            # Last, so that the profiler cannot slow anything that is timed.
            for network in self._networks:
                self._profile(network)
        finally:
            for worker in self._workers:
                worker.close()

    def _worker(self, module: str, environment: dict[str, str]) -> Worker:
        self._workers.append(Worker(f"{__package__}.{module}", environment))
        return self._workers[-1]

    def _progress(self, network: str, text: str) -> None:
        elapsed = time.monotonic() - self._start
        print(f"[{elapsed:4.0f} s] {network}: {text}", file=sys.stderr, flush=True)

    def _fail(self, network: str, contender: str, error: WorkerError) -> None:
        self._runners.pop((network, contender), None)
        self._record.add(network, contender, failure=str(error))
        self._progress(network, f"{contender} failed in {str(error)[:200]}")

    @contextmanager
    def _surviving(self, network: str, contender: str) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self._fail(network, contender, error)

    def _compile(self, jobs: int) -> None:
        def tasks(*contenders: str) -> list[Callable[[Worker], None]]:
            return [
                partial(self._compile_one, network, contender)
                for contender in contenders
                for network in self._networks
                if contender in self._contenders and can_run(contender, network)
            ]

        def compilers() -> list[Worker]:
            return [self._worker("programs", _COMPILING) for _ in range(jobs)]

        makers = [self._worker("inputs", {"JAX_PLATFORMS": "cpu"}) for _ in range(_INPUT_MAKERS)]
        inputs = [partial(self._make_inputs, name) for name in self._networks if self._jax_runners]
        # Ours compiles sooner than lax, and leaves its places to the contender that matters least.
        lanes = [
            (inputs, makers),
            (tasks("lax"), compilers()),
            (tasks("ours", "lax_fused"), compilers()),
            (tasks("torch"), compilers()),
        ]
        with ThreadPoolExecutor(len(lanes)) as pool:
            try:
                list(pool.map(lambda lane: _run_lane(*lane), lanes))
            finally:
                self._deadline = self._start  # After an interrupt, nothing more begins.

    def _call_in_time(self, worker: Worker, function: str, network: str, *args: Any) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise WorkerError(worker, f"{function}: out of time")
        return worker.call(function, network, self._tiny, *args, seconds=left)

    def _make_inputs(self, network: str, maker: Worker) -> None:
        try:
            self._call_in_time(maker, "write_inputs", network, self._scratch / network)
        except WorkerError as error:
            for contender in self._jax_runners:
                self._fail(network, contender, error)

    def _compile_one(self, network: str, contender: str, compiler: Worker) -> None:
        with self._surviving(network, contender):
            if contender == "torch":
                # Its program lives in the process that compiled it.
                runner = self._worker("torch_runner", self._torch_environment())
                seconds = self._call_in_time(runner, "compile_step", network)
            else:
                runner = self._jax_runners[contender]
                path, seconds = self._call_in_time(
                    compiler, "compile_step", network, contender, self._folder, self._choice
                )
                self._programs[network, contender] = path
                runner.call("preload", network, self._tiny, path)
            self._runners[network, contender] = runner
            self._record.add(network, contender, compile_seconds=seconds)
            done = "reused" if seconds is None else f"compiled in {seconds:.0f} s"
            self._progress(network, f"{contender} {done}")

    def _torch_environment(self) -> dict[str, str]:
        return {
            "TORCHINDUCTOR_CACHE_DIR": str(self._folder / "torch"),
            "TORCHINDUCTOR_COMPILE_THREADS": "4",
        }

    def _files(self, network: str, contender: str) -> tuple[Any, ...]:
        return network, self._tiny, self._programs[network, contender], self._scratch / network

    def _still_in(self, network: str) -> dict[str, Worker]:
        runners = {name: self._runners.get((network, name)) for name in self._contenders}
        return {name: runner for name, runner in runners.items() if runner}

    def _begin(self, network: str, contender: str) -> None:
        args = (
            () if contender == "torch" else (*self._files(network, contender), contender == "lax")
        )
        with self._surviving(network, contender):
            found = self._runners[network, contender].call("begin", *args)
            self._record.add(network, contender, **found)

    def _time(self, network: str) -> None:
        names = set(self._still_in(network))
        # Only ours tunes itself in its first step, and needs the GPU to itself for that.
        for together in (names - {"ours"}, names & {"ours"}):
            with ThreadPoolExecutor() as pool:
                list(pool.map(partial(self._begin, network), together))
        times = self._milliseconds(network)
        for name, runner in self._still_in(network).items():
            self._record.add(network, name, milliseconds=times[name])
            with self._surviving(network, name):
                if name == "torch":
                    runner.close()
                else:
                    runner.call("end")
        if times:
            self._progress(network, ", ".join(f"{name} {ms:.2f} ms" for name, ms in times.items()))

    def _milliseconds(self, network: str) -> dict[str, float]:
        while runners := self._still_in(network):
            timers = {name: partial(runner.call, "seconds") for name, runner in runners.items()}
            try:
                return {k: us / 1000 for k, us in interleaved(timers, _SAMPLE_SECONDS).items()}
            except WorkerError as error:
                (failed,) = (name for name, runner in runners.items() if runner is error.worker)
                self._fail(network, failed, error)
        return {}

    def _profile(self, network: str) -> None:
        for name, runner in self._still_in(network).items():
            if name in ("ours", best_lax(self._record.rows[network])):
                with self._surviving(network, name):
                    found = runner.call("profile", *self._files(network, name))
                    self._record.add(network, name, kernels=found)


def _run_lane(tasks: Sequence[Callable[[Worker], None]], workers: Sequence[Worker]) -> None:
    share_out(tasks, workers)
    for worker in workers:
        worker.close()
