"""Splits a step's kernels into ours, with those that our calls launch in cuDNN, and XLA's."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..profile import Launch

# For each instruction of a compiled program, whether it is one of our calls.
Instructions = dict[str, bool]

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*)$", re.MULTILINE)
_PRODUCT_OR_COPY = re.compile(r"nvjet|cublas|(?<!implicit_)gemm|gemv|memcpy|memset", re.IGNORECASE)
_CONVOLUTION = re.compile(r"cudnn|fprop|dgrad|wgrad")
_LISTED = 60


def _as_kernel_name(instruction: str) -> str:
    return re.sub(r"[.-]", "_", instruction)


def instructions_of(hlo: str) -> Instructions:
    return {
        _as_kernel_name(name): 'custom_call_target="jax_cudnn_conv_' in definition
        for name, definition in _INSTRUCTION.findall(hlo)
    }


def _is_ours(launch: Launch, instructions: Instructions) -> bool:
    """By name, since inside a CUDA graph the profile does not say which instruction launched it.

    XLA names its own kernels after instructions. A matrix product could be either side's.
    """
    if not any(instructions.values()):
        return False
    if re.sub(r"__\d+$", "", launch.kernel) in instructions:
        return False
    return bool(_CONVOLUTION.search(launch.kernel)) or not _PRODUCT_OR_COPY.search(launch.kernel)


def split(launches: Iterable[Launch], instructions: Instructions) -> dict[str, Any]:
    """Milliseconds a step: "ours", "xla", and the "longest" kernels."""
    sums = {"ours": 0.0, "xla": 0.0}
    by_kernel: dict[tuple[str, str], float] = defaultdict(float)
    for launch in launches:
        milliseconds = launch.microseconds / 1000
        owner = "ours" if _is_ours(launch, instructions) else "xla"
        sums[owner] += milliseconds
        by_kernel[owner, launch.family] += milliseconds
    rows = sorted(([time, *key] for key, time in by_kernel.items()), reverse=True)
    return sums | {"longest": rows[:_LISTED]}
