"""`python -m jax_cudnn_conv`: checks the installation against lax."""

import importlib.metadata
import platform
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import conv_bias_sigmoid
from ._runtime import is_nvidia, native

# Relative to the norm, against float32. bfloat16 alone accounts for about 4e-3.
_TOLERANCE = 2e-2


def _in_lax(x: Array, w: Array, bias: Array) -> Array:
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return jax.nn.sigmoid(y + bias)


def _both_passes(layer: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    @jax.jit
    def step(x: Array, w: Array, bias: Array, dy: Array) -> tuple[Array, ...]:
        y, pullback = jax.vjp(layer, x, w, bias)
        y, dy = lax.optimization_barrier((y, dy))
        return y, *pullback(dy)

    return step


def _microseconds(step: Callable[..., Any], inputs: list[Array], calls: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = step(*inputs)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / calls * 1e6

    once()
    return median(once() for _ in range(5))


def _print_versions(device: jax.Device) -> None:
    try:
        version = importlib.metadata.version("jax_cudnn_conv")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    print(f"jax_cudnn_conv {version}, JAX {jax.__version__}, Python {platform.python_version()}")
    if not is_nvidia(device):
        print(f"device: {device.device_kind}. JAX sees no NVIDIA GPU, so convolutions run in lax.")
        return
    print(f"device: {device.device_kind}")
    for library in ("driver", "cuDNN", "NVRTC"):
        print("{} {} from {}".format(library, *native().library(library)))
    print(f"cache: {native().cache_folder() or 'none'}")


def _compare(on_gpu: bool) -> bool:
    shape, dtype = ((64, 56, 56, 64), jnp.bfloat16) if on_gpu else ((4, 28, 28, 16), jnp.float32)
    channels = shape[-1]
    shapes = (shape, (3, 3, channels, channels), (channels,), shape)
    scales = (1, (9 * channels) ** -0.5, 1, 1)
    inputs = [
        (scale * jax.random.normal(jax.random.key(seed), size)).astype(dtype)
        for seed, (size, scale) in enumerate(zip(shapes, scales))
    ]
    ours, theirs = _both_passes(conv_bias_sigmoid), _both_passes(_in_lax)
    expected = theirs(*(array.astype(jnp.float32) for array in inputs))
    print(f"conv + bias + sigmoid on x {shape}, {jnp.dtype(dtype).name}; error against lax:")
    agree = True
    for name, found, want in zip(("y", "dx", "dw", "dbias"), ours(*inputs), expected):
        error = float(jnp.linalg.norm((found - want).ravel()) / jnp.linalg.norm(want.ravel()))
        agree &= error <= _TOLERANCE
        print(f"  {name:6}{error:.1e}")
    times = [_microseconds(step, inputs, 20 if on_gpu else 2) for step in (ours, theirs)]
    print("forward and backward: {:.0f} us, lax {:.0f} us".format(*times))
    return agree


def main() -> int:
    try:
        device = jax.local_devices()[0]
        _print_versions(device)
        agree = _compare(is_nvidia(device))
    except RuntimeError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    print("OK" if agree else f"FAILED: an error is above {_TOLERANCE}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
