"""Times conv + bias + residual + relu against conv + bias + relu and one read of a residual."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
from jax import Array

from .layer import Layer, noise_pool, reference_layers, select
from .layer_programs import SETS
from .timing import interleaved, jax_timer, measure_rates


def tuned_steps(layer: Layer, noise: Array) -> dict[str, Any]:
    """dy serves as the residual."""
    steps = {
        "plain": jax.jit(lambda sets: [layer.ours(*one[:3]) for one in sets]),
        "residual": jax.jit(lambda sets: [layer.ours(*one) for one in sets]),
    }
    for step in steps.values():
        step([layer.inputs(noise, 0)] * SETS)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["dense"], help="layers or families")
    names = parser.parse_args().names
    layers = [replace(layer, activation="relu") for layer in select(reference_layers(), names)]
    noise = noise_pool()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
        tuned = list(pool.map(lambda layer: tuned_steps(layer, noise), layers))
    rate = measure_rates().bytes
    print(f"{'microseconds':18}   plain    read residual  over plain + read")
    for layer, steps in zip(layers, tuned):
        sets = [layer.inputs(noise, seed) for seed in range(SETS)]
        times = interleaved({name: jax_timer(step, sets) for name, step in steps.items()})
        plain, fused = times["plain"] / SETS, times["residual"] / SETS
        read = sets[0][3].nbytes / rate * 1e6
        print(f"{layer.name:18}{plain:8.0f}{read:8.0f}{fused:9.0f}{fused / (plain + read):8.2f}")


if __name__ == "__main__":
    main()
