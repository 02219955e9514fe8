"""Runs one network under `torch.compile`, in a worker's process. A step is one CUDA graph."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_networks
from ..torch_networks.workload import Workload

_ON_GPU = torch.cuda.is_available()
_DEVICE = "cuda" if _ON_GPU else "cpu"

_state: dict[str, Any] = {}


def _compiled_step(workload: Workload) -> Callable[[], Any]:
    model = workload.model.to(_DEVICE).to(memory_format=torch.channels_last)
    inputs = workload.inputs.to(_DEVICE)
    if workload.targets is None:
        infer = torch.no_grad()(torch.compile(model.eval(), dynamic=False).__call__)
        return lambda: infer(inputs)
    targets, optimizer = workload.targets.to(_DEVICE), workload.optimizer(model.parameters())

    @torch.compile(dynamic=False, fullgraph=True)
    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return workload.criterion(model(inputs).float(), targets)

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        loss(inputs, targets).backward()
        optimizer.step()

    return step


def compile_step(network: str, tiny: bool) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    torch.backends.cudnn.benchmark = True
    workload = torch_networks.build(network, tiny)
    _state["parameters"] = sum(parameter.numel() for parameter in workload.model.parameters())
    # Warming up must happen on the stream that captures, which cannot be the default one.
    _state["stream"] = torch.cuda.Stream() if _ON_GPU else None
    with torch.cuda.stream(_state["stream"]):
        _state["step"] = _compiled_step(workload)
        for _ in range(3):
            _state["step"]()
    if _ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return time.perf_counter() - start


def begin() -> dict[str, Any]:
    """Gets ready for `seconds`."""
    _state["run"] = _state["step"]
    if _ON_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=_state["stream"]):
            _state["step"]()
        _state["run"] = graph.replay
    return {
        "device": torch.cuda.get_device_name() if _ON_GPU else "cpu",
        "version": str(torch.__version__),
        "parameters": _state["parameters"],
    }


def seconds(steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        _state["run"]()
    if _ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start
