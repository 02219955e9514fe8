"""What a call costs beside its kernels: launches, `vmap`, temporary memory and the first call."""

import argparse
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
from jax import Array

from .first_calls import first_calls, host_noise
from .layer import Function, Layer, both_passes, noise_pool, reference_layers, select
from .timing import interleaved, jax_timer, relative_error

_CHAINED = Layer("chained", "dense", (8, 16, 16, 64), (3, 3), 64)
_CHAIN_LENGTH = 30
_SAMPLE = ("resnet_3x3_56", "diffusion_3x3", "mobilenet_dw3")
_MIB = 2**20


def _race(title: str, functions: dict[str, Function], *args: Any) -> None:
    steps = {name: jax.jit(function) for name, function in functions.items()}
    error = relative_error(*(step(*args) for step in steps.values()))
    times = interleaved({name: jax_timer(step, *args) for name, step in steps.items()})
    (first, a), (second, b) = times.items()
    print(f"{title}: {first} {a:.0f} us, {second} {b:.0f} us, {b / a:.2f}x; error {error:.0e}")


def chain(_: Sequence[Layer]) -> None:
    def through(layer: Function, x: Array, parameters: Any) -> Array:
        for w, bias in parameters:
            x = layer(x, w, bias)
        return x

    noise = noise_pool()
    sets = [_CHAINED.inputs(noise, seed) for seed in range(_CHAIN_LENGTH)]
    functions: dict[str, Function] = {
        name: partial(through, getattr(_CHAINED, name)) for name in ("ours", "lax")
    }
    _race(f"{_CHAIN_LENGTH} chained layers", functions, sets[0][0], [s[1:3] for s in sets])


def vmap(layers: Sequence[Layer]) -> None:
    def one_sample(layer: Layer, x: Array, w: Array, bias: Array) -> Array:
        return layer.ours(x[None], w, bias)[0]

    for layer in layers:
        mapped = jax.vmap(partial(one_sample, layer), (0, None, None))
        steps: dict[str, Function] = {
            "batched": partial(both_passes, layer.ours),
            "vmap": partial(both_passes, mapped),
        }
        _race(layer.name, steps, *layer.inputs(noise_pool(), 0))


def memory(layers: Sequence[Layer]) -> None:
    def line(layer: Layer) -> str:
        ours, lax = (
            jax.jit(layer.step(name, "train")).lower(*layer.types()).compile().memory_analysis()
            for name in ("ours", "lax")
        )
        assert ours and lax
        a, b = ours.temp_size_in_bytes / _MIB, lax.temp_size_in_bytes / _MIB
        return f"{layer.name:18} temporary memory {a:5.0f} MiB, lax {b:5.0f} MiB, {a - b:+5.0f}"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        print("\n".join(pool.map(line, layers)))


def _train_step(layer: Layer, contender: str) -> tuple[Any, Any]:
    inputs = [host_noise(t.shape, t.dtype, seed) for seed, t in enumerate(layer.types())]
    return jax.jit(layer.step(contender, "train")), inputs


def first_call(layers: Sequence[Layer]) -> None:
    for layer in layers:
        stages = first_calls(partial(_train_step, layer))
        seconds = {role: sum(times) for role, times in stages.items()}
        line = "first call: empty cache {cold:.2f} s, second process {warm:.2f} s, lax {lax:.2f} s"
        print(f"{layer.name:18} {line.format(**seconds)}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (first_call, chain, vmap, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_SAMPLE, help="layers or families")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--batch", type=int, help="in place of the layers' own")
    args = parser.parse_args()
    layers = select(reference_layers(), args.names)
    if args.batch:
        layers = [replace(layer, x=(args.batch, *layer.x[1:])) for layer in layers]
    for name in args.only:
        parts[name](layers)


if __name__ == "__main__":
    main()
