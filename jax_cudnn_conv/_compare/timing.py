"""Wall-clock time of compiled programs that take turns."""

from collections.abc import Callable, Sequence
from math import ceil
from time import perf_counter
from typing import Any

import jax

# Waiting for the device can take a millisecond, which must be a small part of a sample.
_SAMPLE_SECONDS = 0.05
_MAX_CALLS = 1000
_BUDGET_SECONDS = 2.0
_MIN_ROUNDS, _MAX_ROUNDS = 4, 8


def samples(programs: Sequence[Callable[[], Any]]) -> list[list[float]]:
    """For each program, which has run before, several measurements of the seconds in a call."""
    counts = [min(_MAX_CALLS, ceil(_SAMPLE_SECONDS / _each(program, 1))) for program in programs]
    found: list[list[float]] = [[] for _ in programs]
    order, start = list(range(len(programs))), perf_counter()
    for turn in range(_MAX_ROUNDS):
        if turn >= _MIN_ROUNDS and perf_counter() - start > _BUDGET_SECONDS:
            break
        for i in order:
            found[i].append(_each(programs[i], counts[i]))
        # What a GPU ran just before moves a time by some percent.
        order.reverse()
    return found


def _each(program: Callable[[], Any], calls: int) -> float:
    start = perf_counter()
    for _ in range(calls - 1):
        program()
    jax.block_until_ready(program())
    return (perf_counter() - start) / calls
