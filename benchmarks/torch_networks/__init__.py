"""The bfloat16 networks of `benchmarks.networks` in PyTorch, each in a module of the same name."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .workload import Workload

TWINS = ("unet", "convnext", "efficientnet", "resnet", "diffusion", "decoder")


def build(name: str, tiny: bool) -> "Workload":
    # Imported late, since PyTorch is optional.
    return importlib.import_module(f".{name}", __name__).workload(tiny)
