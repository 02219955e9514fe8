"""Times layers against lax, the floor and, on request, torch.compile, and checks the results."""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

# PyTorch's workers need room on the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

from .layer import PASSES, Layer, noise_pool, reference_layers, select
from .layer_programs import SETS, LaxCompilers, compile_step
from .profile import kernel_times, table
from .sweep import sweep_layers
from .timing import Rates, Timer, interleaved, jax_timer, measure_rates, relative_error

_LAYERS_AT_ONCE = 25  # Are compiled and then timed, so that a run which is cut short has results.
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
            runs = {key[1]: run for key, run in steps.items() if key[::2] == (layer.name, which)}
            if "lax" in runs:
                error = disagreement(*(runs[name](sets)[0] for name in ("ours", "lax")))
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
        gain = f"{times['lax'] / times['ours']:7.2f}x" if "lax" in times else ""
        cells.append(f"{''.join(shown)}{gain:8}")
    if "lax" in times:
        cells.append(f" {result['error']:.0e}{'' if result['agrees'] else ' WRONG'}")
    return " |".join(cells)


_COLUMNS = ("floor", "ours", "lax", "torch")


def summary(results: Sequence[Result]) -> str:
    lines = [f"{'geometric means':24}   vs lax (least)  vs best peer  over floor"]
    for family in (*dict.fromkeys(result["family"] for result in results), "all"):
        for which in PASSES:
            rows = [result[which] for result in results if family in (result["family"], "all")]
            gains = [row["lax"] / row["ours"] for row in rows if "lax" in row]
            gain = f"{geometric_mean(gains):8.2f}x ({min(gains):4.2f}x)" if gains else ""
            line = f"{family:18}{which:6}{gain:17}"
            peer = ""
            if all("torch" in row for row in rows):
                peer = f"{geometric_mean(min(r['lax'], r['torch']) / r['ours'] for r in rows):.2f}x"
            floor = geometric_mean(row["ours"] / row["floor"] for row in rows)
            lines.append(f"{line}{peer:>14}{floor:11.2f}x")
    return "\n".join(lines)


def _prepare(
    layers: Sequence[Layer], lax: LaxCompilers | None, noise: jax.Array, torch: TorchWorkers
) -> dict[Any, Any]:
    """Each contender tunes itself by timing, so they take turns."""
    cores, keys = os.cpu_count() or 1, list(product(layers, PASSES))
    with ThreadPoolExecutor(cores) as pool:
        ours = pool.map(lambda key: compile_step(key[0], "ours", key[1]), keys)
        programs = {"ours": ours, "lax": lax.compile(keys) if lax else []}
        steps = {
            (layer.name, contender, which): step
            for contender, compiled in programs.items()
            for (layer, which), step in zip(keys, compiled)
            if step
        }
    with ThreadPoolExecutor(min(cores, 6)) as pool:
        list(pool.map(lambda layer: tune(layer, steps, noise), layers))
    prepared = [torch.prepare(*key) for key in product(filter(torch.has, layers), PASSES)]
    for pending in torch.configured + prepared:
        pending.result()
    return steps


def run(
    layers: Sequence[Layer],
    with_torch: Sequence[Layer] = (),
    profile: bool = False,
    alone: bool = False,
) -> tuple[Rates, list[Result]]:
    rates, noise = measure_rates(), noise_pool()
    torch = TorchWorkers(with_torch, os.cpu_count() or 1)
    device = jax.devices()[0].device_kind
    print(
        f"{device}: {rates.flops / 1e12:.0f} TFLOP/s, {rates.bytes / 1e12:.2f} TB/s; microseconds"
    )
    heads = "".join(f"{key:>7}" for key in _COLUMNS)
    print(f"{'fwd | train':18} |{heads}  vs lax |{heads}  vs lax | error", flush=True)
    steps: dict[Any, Any] = {}
    results = []
    with closing(LaxCompilers()) as lax:
        for first in range(0, len(layers), _LAYERS_AT_ONCE):
            some = layers[first : first + _LAYERS_AT_ONCE]
            steps |= _prepare(some, None if alone else lax, noise, torch)
            for layer in some:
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
    parser.add_argument("--alone", action="store_true", help="without lax, whose tuning is slow")
    parser.add_argument("--sweep", type=int, metavar="COUNT", help="random layers, not the list")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--profile", action="store_true", help="list our train step's kernels")
    parser.add_argument("--json", type=Path, help="write the results here")
    args = parser.parse_args()
    if (args.sweep or args.alone) and args.torch is not None:
        parser.error("--torch takes the listed layers only, and lax beside it")
    layers = select(
        sweep_layers(args.sweep, args.seed) if args.sweep else reference_layers(), args.names
    )
    with_torch = [] if args.torch is None else select(layers, args.torch)
    rates, results = run(layers, with_torch, args.profile, args.alone)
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
