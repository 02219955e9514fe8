"""Shows how far tuning has come, where a person is watching."""

import os
import sys
import threading
from collections.abc import Callable

import jax

from ._runtime import has_native, is_nvidia, native

_QUIET_SECONDS = 3
_POLL_SECONDS = 0.5


def is_wanted() -> bool:
    if os.environ.get("JAX_CUDNN_CONV_PROGRESS") == "0":
        return False
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


class Meter:
    """One line on stderr. It is written from Python, which is all that a notebook may show."""

    def __init__(self, progress: Callable[[], tuple[int, int, float]]) -> None:
        self._progress = progress
        self._lock = threading.Lock()
        self._replaced = threading.Event()
        self._shown_seconds: float | None = None  # On a line that is not yet ended.

    def watch(self) -> None:
        """Anew for each program, since a notebook shows a thread's output in the cell that
        started it."""
        with self._lock:
            self._replaced.set()
            self._replaced = threading.Event()
            threading.Thread(target=self._poll, args=(self._replaced,), daemon=True).start()

    def _poll(self, replaced: threading.Event) -> None:
        while not replaced.wait(_POLL_SECONDS):
            with self._lock:
                self.update()

    def update(self) -> None:
        finished, total, seconds = self._progress()
        if finished < total and seconds >= _QUIET_SECONDS:
            self._shown_seconds = seconds
            _write(f"tuning convolutions, {finished} of {total}, {seconds:.0f} s", end="")
        elif self._shown_seconds is not None:
            _write(f"tuned convolutions in {self._shown_seconds:.0f} s", end="\n")
            self._shown_seconds = None


def _write(text: str, end: str) -> None:
    print(f"\rjax_cudnn_conv: {text:44}", end=end, file=sys.stderr, flush=True)


_meter = Meter(lambda: native().progress())


def show_progress() -> None:
    """Called as a program is lowered. It is tuned later, when it first runs."""
    if is_wanted() and has_native() and is_nvidia(jax.local_devices()[0]):
        _meter.watch()
