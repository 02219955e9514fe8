"""The same layers in PyTorch: compiled, channels_last, with cudnn.benchmark, as a CUDA graph.

These functions run in worker processes, so that layers compile side by side.
"""

import importlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

_ACTIVATIONS = {
    "identity": lambda z: z,
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": partial(F.gelu, approximate="tanh"),
}

# The fields of a `Layer`, which would bring JAX into the worker, and its output shape as "y".
Spec = dict[str, Any]

_steps: dict[tuple[str, str], Callable[..., Any]] = {}
_loaded: list[Any] = []


def _padding(spec: Spec) -> list[tuple[int, int]]:
    if not isinstance(spec["padding"], str):
        return spec["padding"]
    small, large = (spec["x"], spec["y"]) if spec["transpose"] else (spec["y"], spec["x"])
    totals = [
        max((n - 1) * spec["stride"] + (k - 1) * spec["dilation"] + 1 - size, 0)
        for n, k, size in zip(small[1:-1], spec["kernel"], large[1:-1])
    ]
    # PyTorch models pad SAME evenly, for an output of the same size.
    return [((total + 1) // 2,) * 2 for total in totals]


def _as_one_row(spec: Spec) -> Spec:
    """There is no channels_last for 1D, and PyTorch is faster with it on an image of height 1."""
    if len(spec["kernel"]) > 1:
        return spec
    images = {key: [spec[key][0], 1, *spec[key][1:]] for key in ("x", "y")}
    return spec | images | {"kernel": [1, *spec["kernel"]], "padding": [(0, 0), *_padding(spec)]}


def _layer(spec: Spec) -> Callable[..., Any]:
    rank, pairs = len(spec["kernel"]), _padding(spec)
    keywords = {
        key: [spec[key] if size > 1 else 1 for size in spec["x"][1:-1]]
        for key in ("stride", "dilation")
    }
    keywords |= {"groups": spec["groups"], "padding": [min(pair) for pair in pairs]}
    extra = [p - min(pair) for pair in reversed(pairs) for p in pair]
    if spec["transpose"]:
        keywords["output_padding"] = [
            out - ((n - 1) * spec["stride"] + (k - 1) * spec["dilation"] + 1 - sum(pair))
            for out, n, k, pair in zip(spec["y"][1:-1], spec["x"][1:-1], spec["kernel"], pairs)
        ]
    conv = getattr(F, f"conv_transpose{rank}d" if spec["transpose"] else f"conv{rank}d")
    activation = _ACTIVATIONS[spec["activation"]]

    def layer(x: Any, w: Any, bias: Any) -> Any:
        return activation(conv(F.pad(x, extra) if any(extra) else x, w, bias, **keywords))

    return layer


def _inputs(spec: Spec) -> list[Any]:
    def channels_last(*shape: int) -> Any:
        values = torch.randn(shape, device="cuda", dtype=getattr(torch, spec["dtype"]))
        return values.movedim(-1, 1)

    channels, features, groups = spec["x"][-1], spec["features"], spec["groups"]
    outer, inner = (channels, features) if spec["transpose"] else (features, channels)
    w = channels_last(outer, *spec["kernel"], inner // groups)
    w.mul_(w[0].numel() ** -0.5)
    bias = channels_last(1, features)[0].clone()
    return [channels_last(*spec["x"]), w, bias, channels_last(*spec["y"])]


def _step(spec: Spec, which: str) -> Callable[..., Any]:
    layer = _layer(spec)
    if which == "train" and spec["per_example"]:

        def one(x: Any, w: Any, bias: Any, dy: Any) -> Any:
            y, pullback = torch.func.vjp(lambda w, bias: layer(x[None], w, bias)[0], w, bias)
            return y, *pullback(dy)

        return torch.func.vmap(one, (0, None, None, 0))
    compiled = torch.compile(layer, dynamic=False)
    if which == "fwd":
        return lambda x, w, bias, dy: compiled(x, w, bias)

    def train(x: Any, w: Any, bias: Any, dy: Any) -> Any:
        leaves = [tensor.detach().requires_grad_() for tensor in (x, w, bias)]
        y = compiled(*leaves)
        return y, *torch.autograd.grad(y, leaves, dy)

    return train


def configure() -> None:
    """Leaves the GPU alone, so the slow imports can happen while JAX tunes."""
    importlib.import_module("torch._inductor.compile_fx")
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 256
    torch._inductor.config.compile_threads = 1


def prepare(spec: Spec, which: str) -> None:
    spec = _as_one_row(spec)
    step = _steps[spec["name"], which] = _step(spec, which)
    step(*_inputs(spec))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def load(spec: Spec, which: str, sets: int) -> None:
    step, inputs = _steps[spec["name"], which], [_inputs(_as_one_row(spec)) for _ in range(sets)]
    step(*inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [step(*one) for one in inputs]
    _loaded[:] = graph, inputs, outputs


def replay(calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        _loaded[0].replay()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def unload() -> None:
    _loaded.clear()
    torch.cuda.empty_cache()
