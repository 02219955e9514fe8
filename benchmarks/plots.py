"""Charts of what `benchmarks.layers --json` wrote. As a command, it draws the README's."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from .layer import Layer
from .timing import Rates


def speed_ups(results: Sequence[dict[str, Any]], device: str) -> Figure:
    figure, axes = plt.subplots(figsize=(10, 4.2), layout="constrained")
    for family in dict.fromkeys(result["family"] for result in results):
        rows = [result for result in results if result["family"] == family]
        gains = [row["train"]["lax"] / row["train"]["ours"] for row in rows]
        names = [row["name"] for row in rows]
        bars = axes.bar(names, [gain - 1 for gain in gains], bottom=1, label=family)
        axes.bar_label(bars, [f"{gain:.{int(gain < 10)}f}" for gain in gains], fontsize=7)
    axes.set(yscale="log", ylabel="speed-up over lax", title=f"Forward and backward, {device}")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.tick_params("x", labelrotation=90, labelsize=8)
    axes.margins(x=0.01, y=0.08)
    axes.legend(frameon=False, loc="upper left")
    return figure


def roofline(layers: Sequence[Layer], results: Sequence[dict[str, Any]], rates: Rates) -> Figure:
    """Of the forward pass. The roof is that of the 16-bit types."""
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    intensities = [layer.flops / layer.bytes for layer in layers]
    for name in ("lax", "ours"):
        speeds = [layer.flops / row["fwd"][name] / 1e6 for layer, row in zip(layers, results)]
        axes.scatter(intensities, speeds, label=name)
    corners = sorted([min(intensities) / 2, rates.flops / rates.bytes, max(intensities) * 2])
    axes.plot(corners, [min(rates.flops, i * rates.bytes) / 1e12 for i in corners], "k", lw=1)
    axes.set(xscale="log", yscale="log", xlabel="FLOP / byte", ylabel="TFLOP/s")
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    record = json.loads(args.results.read_text())
    speed_ups(record["layers"], record["device"]).savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
