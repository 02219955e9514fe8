"""Realistic layers drawn from a seed, to check that the rules hold beyond the listed shapes."""

import random
from math import prod
from typing import Any

from .layer import Layer

_KINDS = ("dense", "dense", "dense", "thin", "grouped", "resampling", "odd", "long", "mapped")
_MAX_ELEMENTS = 40_000_000
_MAX_PRODUCTS = 4e10


def _sizes(rng: random.Random, kind: str) -> dict[str, Any]:
    pick = rng.choice
    rank = pick([1, 2, 2, 2, 2, 3])
    width = pick([16, 24, 32, 48, 64, 96, 100, 128, 192, 256, 384, 512])
    channels, features, k = (
        width,
        pick([width, width, 2 * width, width // 2]),
        pick([3, 3, 3, 1, 5]),
    )
    extra: dict[str, Any] = {}
    if kind == "dense":
        extra = pick(
            [{}, {}, {}, {"stride": 2}, {"dilation": pick([2, 4, 64 if rank == 1 else 12])}]
        )
    elif kind == "thin" and rng.random() < 0.5:
        channels, features, k = pick([1, 3, 3, 4]), pick([16, 32, 64]), pick([3, 5, 7])
        extra = {"stride": pick([1, 2])}
    elif kind == "thin":
        channels, features = pick([16, 32, 64, 128]), pick([1, 2, 3])
    elif kind == "grouped":
        features, k = width, pick([3, 3, 5, 7])
        extra = {"groups": pick([width, width, width // 4, 2, 4]), "stride": pick([1, 1, 2])}
    elif kind == "odd":
        channels, features = (pick([1, 2, 5, 6, 7, 10, 13, 17, 33, 50, 67, 130]) for _ in range(2))
        extra = {"stride": pick([1, 1, 2])}
    elif kind == "long":
        rank, k = pick([(1, 15), (1, 31), (1, 128), (1, 251), (2, 9), (2, 13)])
        channels = features = pick([16, 64, 256, 768])
        extra = {"groups": pick([1, 1, 4, 16, channels]), "stride": pick([1, 1, 4])}
    elif kind == "mapped":
        channels, k = pick([3, 4, 16, 32, 64]), pick([3, 3, 4, 8 if rank < 3 else 1])
        features = pick([16, 32, 64, 128])
        extra = {"copies": pick([2, 5, 8, 32, 200]), "stride": pick([1, 2, max(k // 2, 1)])}
    elif rng.random() < 0.75:
        k, extra = pick([2, 3, 4]), {"stride": 2, "transpose": True}
    else:
        channels, k = pick([3, 96]), pick([2, 4, 14] if rank < 3 else [2, 4])
        extra = {"stride": k, "padding": "VALID"}
    side = pick(
        {1: [500, 1001, 4096, 16000], 2: [14, 19, 28, 33, 56, 65, 127], 3: [16, 21, 32]}[rank]
    )
    batch = pick([1, 2, 4, 8, 16, 32, 64, 256])
    kernel = [min(k, 3) if rank == 3 and "padding" not in extra else k] * rank
    return {"x": [batch, *[side] * rank, channels], "kernel": kernel, "features": features, **extra}


def sweep_layers(count: int, seed: int) -> list[Layer]:
    rng = random.Random(seed)
    layers: list[Layer] = []
    while len(layers) < count:
        kind = rng.choice(_KINDS)
        dtype = rng.choice([*["bfloat16"] * 4, "float16", *["float32"] * 4, "float64"])
        layer = Layer(
            f"sweep_{len(layers)}",
            kind,
            dtype=dtype,
            precision=rng.choice([None, None, "highest"]) if dtype == "float32" else None,
            activation=rng.choice(["identity", "sigmoid", "relu", "tanh", "silu", "gelu"]),
            channel_first=rng.random() < 0.25,
            **_sizes(rng, kind),
        )
        # Without tensor cores, a layer of the same duration is much smaller.
        scale = 8 if dtype == "float64" or layer.precision else 1
        pixels = (
            layer.copies * prod(layer.x[:-1]) * (2 ** len(layer.kernel) if layer.transpose else 1)
        )
        products = pixels * prod(layer.kernel) * layer.x[-1] * layer.features / layer.groups
        if (
            pixels * max(layer.x[-1], layer.features) <= _MAX_ELEMENTS
            and products / layer.stride ** len(layer.kernel) * scale <= _MAX_PRODUCTS
        ):
            layers.append(layer)
    return layers
