"""Times layers against lax, the floor and, on request, torch.compile, and checks the results."""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

# PyTorch's workers need room on the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

from .layer import PASSES, Layer, noise_pool, reference_layers, select
from .profile import kernel_times, table
from .sweep import sweep_layers
from .timing import Rates, Timer, interleaved, jax_timer, measure_rates, relative_error

# Different inputs in one call hide the dispatch and keep the data out of L2.
SETS = 4
# Against lax in the same dtype: both sides' rounding counts, and relu's gradient may flip with it.
_TOLERANCE = {"bfloat16": 6e-2, "float16": 3e-2, "float32": 3e-2, "float64": 1e-9}

Result = dict[str, Any]


def _in_torch(function: str, *args: Any) -> Any:
    return getattr(importlib.import_module(".torch_peer", __package__), function)(*args)


class TorchWorkers:
    def __init__(self, layers: Sequence[Layer], count: int) -> None:
        context = multiprocessing.get_context("spawn")
        pools = [ProcessPoolExecutor(1, context) for _ in range(min(count, len(layers)))]
        self._pool = {layer.name: pools[i % len(pools)] for i, layer in enumerate(layers)}
        self.configured = [pool.submit(_in_torch, "configure") for pool in pools]
        self._spec = {layer.name: asdict(layer) | {"y": layer.types()[3].shape} for layer in layers}

    def has(self, layer: Layer) -> bool:
        return layer.name in self._pool

    def call(self, layer: Layer, function: str, *args: Any) -> Future[Any]:
        return self._pool[layer.name].submit(_in_torch, function, *args)

    def prepare(self, layer: Layer, which: str) -> Future[Any]:
        return self.call(layer, "prepare", self._spec[layer.name], which)

    def timer(self, layer: Layer, which: str) -> Timer:
        self.call(layer, "load", self._spec[layer.name], which, SETS).result()
        return lambda calls: self.call(layer, "replay", calls).result()


def compile_step(layer: Layer, contender: str, which: str) -> Any:
    step = layer.step(contender, which)
    with jax.enable_x64(layer.dtype == "float64"):
        return (
            jax.jit(lambda sets: [step(*one) for one in sets])
            .lower([layer.types()] * SETS)
            .compile()
        )


def disagreement(found: Sequence[jax.Array], expected: Sequence[jax.Array]) -> float:
    """The largest relative error among a step's results: y, then any of dx, dw and the bias's."""
    if len(found) == 1:
        return float(relative_error(found, expected))
    # The bias gradient may be one sum that cancels by chance. dw's sums have similar terms.
    dw, dbias, ours = (np.asarray(a, np.float64) for a in (*expected[-2:], found[-1]))
    size = np.sqrt(max(np.mean(dw**2), np.mean(dbias**2)))
    of_bias = np.sqrt(np.mean((ours - dbias) ** 2)) / size
    return float(np.maximum(relative_error(found[:-1], expected[:-1]), of_bias))


def tune(layer: Layer, steps: dict[Any, Any], noise: jax.Array) -> None:
    """Also compiles what makes the inputs and checks the results."""
    with jax.enable_x64(layer.dtype == "float64"):
        sets = [layer.inputs(noise, 0)] * SETS
        for which in PASSES:
            outputs = steps[layer.name, "ours", which](sets)[0]
            disagreement(outputs, outputs)


def measure(
    layer: Layer,
    steps: dict[Any, Any],
    noise: jax.Array,
    rates: Rates,
    torch: TorchWorkers,
) -> Result:
    result: Result = {"name": layer.name, "family": layer.family, "error": 0.0}
    with jax.enable_x64(layer.dtype == "float64"):
        sets = [layer.inputs(noise, seed) for seed in range(SETS)]
        for which in PASSES:
            runs = {name: steps[layer.name, name, which] for name in ("ours", "lax")}
            error = disagreement(*(run(sets)[0] for run in runs.values()))
            result["error"] = float(np.maximum(error, result["error"]))
            timers = {name: jax_timer(run, sets) for name, run in runs.items()}
            if torch.has(layer):
                timers["torch"] = torch.timer(layer, which)
            result[which] = {name: us / SETS for name, us in interleaved(timers).items()}
            result[which]["floor"] = layer.floor(rates, which)
            if torch.has(layer):
                torch.call(layer, "unload").result()
    result["agrees"] = result["error"] <= _TOLERANCE[layer.dtype]
    return result


def _line(result: Result) -> str:
    cells = [f"{result['name']:18}"]
    for which in PASSES:
        times = result[which]
        shown = (f"{times[key]:7.0f}" if key in times else f"{'':7}" for key in _COLUMNS)
        cells.append(f"{''.join(shown)}{times['lax'] / times['ours']:7.2f}x")
    return " |".join(cells) + f" | {result['error']:.0e}{'' if result['agrees'] else ' WRONG'}"


_COLUMNS = ("floor", "ours", "lax", "torch")


def summary(results: Sequence[Result]) -> str:
    lines = [f"{'geometric means':24}   vs lax (least)  vs best peer  over floor"]
    for family in (*dict.fromkeys(result["family"] for result in results), "all"):
        for which in PASSES:
            rows = [result[which] for result in results if family in (result["family"], "all")]
            gains = [row["lax"] / row["ours"] for row in rows]
            line = f"{family:18}{which:6}{geometric_mean(gains):8.2f}x ({min(gains):4.2f}x)"
            peer = ""
            if all("torch" in row for row in rows):
                peer = f"{geometric_mean(min(r['lax'], r['torch']) / r['ours'] for r in rows):.2f}x"
            floor = geometric_mean(row["ours"] / row["floor"] for row in rows)
            lines.append(f"{line}{peer:>14}{floor:11.2f}x")
    return "\n".join(lines)


def run(
    layers: Sequence[Layer], with_torch: Sequence[Layer] = (), profile: bool = False
) -> tuple[Rates, list[Result]]:
    start = time.monotonic()

    def progress(text: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {text}", file=sys.stderr, flush=True)

    cores = os.cpu_count() or 1
    torch = TorchWorkers(with_torch, cores)
    noise = noise_pool()
    # Each contender tunes itself by timing, so they take turns.
    with ThreadPoolExecutor(cores) as pool:
        progress(f"compiling {len(layers)} layers")
        keys = [
            (layer, name, which) for layer in layers for name in ("lax", "ours") for which in PASSES
        ]
        compiled = pool.map(lambda key: compile_step(*key), keys)
        steps = {(layer.name, *rest): step for (layer, *rest), step in zip(keys, compiled)}
    with ThreadPoolExecutor(min(cores, 6)) as pool:
        progress("tuning")
        list(pool.map(lambda layer: tune(layer, steps, noise), layers))
    if with_torch:
        progress(f"compiling {len(with_torch)} layers in PyTorch")
        prepared = [torch.prepare(layer, which) for layer in with_torch for which in PASSES]
        for pending in torch.configured + prepared:
            pending.result()

    progress("timing")
    rates = measure_rates()
    device = jax.devices()[0].device_kind
    print(
        f"{device}: {rates.flops / 1e12:.0f} TFLOP/s, {rates.bytes / 1e12:.2f} TB/s; microseconds"
    )
    heads = "".join(f"{key:>7}" for key in _COLUMNS)
    print(f"{'fwd | train':18} |{heads}  vs lax |{heads}  vs lax | error")
    results = []
    for layer in layers:
        results.append(measure(layer, steps, noise, rates, torch))
        print(_line(results[-1]), flush=True)
    print(summary(results), flush=True)
    for layer in layers if profile else ():
        with jax.enable_x64(layer.dtype == "float64"):
            sets = [layer.inputs(noise, seed) for seed in range(SETS)]
            times = kernel_times(steps[layer.name, "ours", "train"], sets)
        print(f"{layer.name}\n{table({name: us / SETS for name, us in times.items()})}", flush=True)
    return rates, results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="layers or families (default: all)")
    parser.add_argument(
        "--torch", nargs="*", metavar="NAME", help="time PyTorch too, on these (default: all)"
    )
    parser.add_argument("--sweep", type=int, metavar="COUNT", help="random layers, not the list")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--profile", action="store_true", help="list our train step's kernels")
    parser.add_argument("--json", type=Path, help="write the results here")
    args = parser.parse_args()
    if args.sweep and args.torch is not None:
        parser.error("--torch takes the listed layers only")
    layers = select(
        sweep_layers(args.sweep, args.seed) if args.sweep else reference_layers(), args.names
    )
    rates, results = run(
        layers, [] if args.torch is None else select(layers, args.torch), args.profile
    )
    if args.json:
        record = {
            "device": jax.devices()[0].device_kind,
            "rates": rates._asdict(),
            "layers": results,
        }
        args.json.write_text(json.dumps(record, indent=1))
    return 0 if all(result["agrees"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
