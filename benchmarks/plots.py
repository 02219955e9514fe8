"""Charts of the benchmarks' results. As a command, it draws that of `benchmarks.models --json`."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from .layer import Layer
from .models.record import Record, Row, best_lax
from .networks import YARDSTICK
from .timing import Rates


def network_gains(rows: Mapping[str, Row]) -> Figure:
    """Of the ten networks, from the least gain to the greatest."""
    times = {
        name: [row[one]["milliseconds"] for one in (best_lax(row) or "lax", "ours")]
        for name, row in rows.items()
        if name in YARDSTICK
    }
    names = sorted(times, key=lambda name: times[name][0] / times[name][1])
    gains = [times[name][0] / times[name][1] for name in names]
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    bars = axes.barh(names, gains)
    labels = [f"{g:.2f}x   {times[n][0]:.1f} to {times[n][1]:.1f} ms" for n, g in zip(names, gains)]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="k", lw=1)
    device = rows[names[0]]["ours"]["device"]
    axes.set(xlabel="speed-up over lax", title=f"Whole steps with accelerate, {device}")
    axes.set_xlim(0, 1.35 * max(gains))
    axes.invert_yaxis()
    return figure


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
    network_gains(Record.read(args.results).rows).savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
