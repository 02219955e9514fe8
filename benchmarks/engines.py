"""Profiles layers: times and checks every engine that the tuner tries for each of their calls."""

import argparse
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jax

from jax_cudnn_conv._runtime import native

from .layer import Layer, reference_layers, select
from .sweep import sweep_layers


def problems_of(layer: Layer) -> list[str]:
    with jax.enable_x64(layer.dtype == "float64"):
        traced = jax.jit(layer.step("ours", "train")).trace(*layer.types())
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    problems = (found.replace("\\22", '"') for found in re.findall(r'problem = "([^"]*)"', text))
    return [problem for problem in problems if json.loads(problem)["op"] != "bias_grad"]


def profile(layer: Layer, shown: int) -> str:
    lines = []
    for problem in problems_of(layer):
        p = json.loads(problem)
        sizes = {key: p[key] for key in ("x_size", "channels", "features", "groups", "window")}
        lines.append(f"{layer.name} {p['op']} {sizes}")
        findings = sorted(native().survey(problem), key=lambda row: (bool(row[2]), row[1]))
        lines += [f"  {time:9.1f} us  {name} {fault}" for name, time, fault in findings[:shown]]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="layers or families (default: all listed)")
    parser.add_argument("--top", type=int, default=5, help="engines to show for each call")
    args = parser.parse_args()
    layers = reference_layers()
    layers = select([*layers, *sweep_layers(100, 0)], args.names or [x.name for x in layers])
    with ThreadPoolExecutor(4) as pool:
        for text in pool.map(lambda layer: profile(layer, args.top), layers):
            print(text, flush=True)


if __name__ == "__main__":
    main()
