"""Wall-clock timing, and the rates that the floor is made of."""

import time
from collections.abc import Callable, Mapping
from math import ceil
from statistics import median
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# Runs something this many times and returns the seconds that it took.
Timer = Callable[[int], float]

_ROUNDS = 8  # Even, so that both directions of `interleaved` count alike.
_SAMPLE_SECONDS = 0.01


def jax_timer(function: Callable[..., Any], *args: Any) -> Timer:
    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = function(*args)
        jax.block_until_ready(results)
        return time.perf_counter() - start

    return run


def _enough_calls(timer: Timer, sample: float) -> tuple[int, int]:
    """The calls that add a sample's length to a single one, and the rounds worth their time."""
    single, calls = min(timer(1), timer(1)), 1
    if single > 10 * sample:
        return 1, 1
    while (added := timer(1 + calls) - single) < sample:
        calls = ceil(calls * 1.2 * sample / max(added, sample / 4))
    return calls, _ROUNDS


def interleaved(
    timers: Mapping[str, Timer], sample_seconds: float = _SAMPLE_SECONDS
) -> dict[str, float]:
    """Median microseconds a call, warm, with the contenders taking turns.

    Starting the device and waiting for it can take a millisecond, so a sample is the time that
    further calls add to a single one. What the GPU ran just before moves a time by some percent,
    so the ring of contenders changes direction every round.
    """
    plans = {name: _enough_calls(timer, sample_seconds) for name, timer in timers.items()}
    samples: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for turn in range(_ROUNDS):
        order[1:] = reversed(order[1:])
        for name in order:
            calls, rounds = plans[name]
            if turn < rounds:
                samples[name].append((timers[name](1 + calls) - timers[name](1)) / calls * 1e6)
    return {name: median(values) for name, values in samples.items()}


class Rates(NamedTuple):
    flops: float  # Of a 16-bit matrix product.
    bytes: float  # Read plus written.


def measure_rates() -> Rates:
    size = 8192 if jax.default_backend() == "gpu" else 512
    a = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    large = jnp.tile(a, (8, 1))
    times = interleaved(
        {
            "matmul": jax_timer(jax.jit(jnp.matmul), a, a),
            "copy": jax_timer(jax.jit(jnp.negative), large),
        }
    )
    return Rates(2 * size**3 / times["matmul"] * 1e6, 2 * large.nbytes / times["copy"] * 1e6)


@jax.jit
def relative_error(found: Any, expected: Any) -> jax.Array:
    """The largest, over the leaves, of the error's norm over the expected value's."""

    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (v.astype(jnp.promote_types(v.dtype, jnp.float32)).ravel() for v in (a, b))
        return jnp.linalg.norm(a - b) / jnp.linalg.norm(b)

    return jnp.stack(jax.tree.leaves(jax.tree.map(error, found, expected))).max()
