"""The installation check, and the longer report."""

import importlib.metadata
import os
import platform

import jax

from .._runtime import architecture, is_nvidia, native
from .layers import LAYERS, Layer, Measurement, measure

_TOLERANCE = 2e-2  # bfloat16 alone accounts for about 4e-3.
_SETTINGS = ("JAX_CUDNN_CONV_", "XLA_FLAGS", "XLA_PYTHON_CLIENT_", "NVIDIA_TF32_OVERRIDE")


def check() -> bool:
    device = jax.local_devices()[0]
    _print_versions(device)
    layer, dtype = _sized(LAYERS[0], device), _dtypes(device)[0]
    print(f"conv + bias + sigmoid on x {layer.x}, {dtype}; error against lax:")
    found = measure(layer, dtype, [device])
    for name, error in found.errors.items():
        print(f"  {name:6}{error:.1e}")
    print(f"forward and backward: {found.microseconds:.0f} us, lax {found.lax_microseconds:.0f} us")
    print("OK" if _agrees(found) else f"FAILED: an error is above {_TOLERANCE}")
    return _agrees(found)


def report() -> bool:
    devices = jax.local_devices()
    _print_versions(devices[0])
    print(f"{platform.platform()}, {os.cpu_count()} cores, local devices: {len(devices)}")
    for name in sorted(name for name in os.environ if name.startswith(_SETTINGS)):
        print(f"{name}={os.environ[name]}")
    print("\nconv + bias + sigmoid, forward and backward; the largest error against lax in float32")
    print(f"{'layer':16}{'dtype':10}   error       us   lax us   gain  engines")
    dtypes = _dtypes(devices[0])
    rows = [(layer, dtype, devices[:1]) for dtype in dtypes for layer in LAYERS]
    if len(devices) > 1:
        rows.append((LAYERS[0]._replace(name=f"on {len(devices)} devices"), dtypes[0], devices))
    failures = sum(not _print_row(*row) for row in rows)
    print(f"FAILED: {failures} of {len(rows)}" if failures else "OK")
    return not failures


def _print_row(layer: Layer, dtype: str, devices: list[jax.Device]) -> bool:
    # Before the work, so that a crash shows its layer.
    print(f"{layer.name:16}{dtype:10}", end="", flush=True)
    try:
        found = measure(_sized(layer, devices[0]), dtype, devices)
    except (RuntimeError, ValueError) as error:
        print(f"FAILED: {error}")
        return False
    ours, theirs = found.microseconds, found.lax_microseconds
    engines = ", ".join(dict.fromkeys(found.engines))
    verdict = "" if _agrees(found) else f"  FAILED: {found.errors}"
    worst = max(found.errors.values())
    print(f"{worst:8.1e}{ours:9.0f}{theirs:9.0f}{theirs / ours:6.2f}x  {engines}{verdict}")
    return _agrees(found)


def _agrees(found: Measurement) -> bool:
    return all(error <= _TOLERANCE for error in found.errors.values())


def _sized(layer: Layer, device: jax.Device) -> Layer:
    return layer if is_nvidia(device) else layer.for_a_cpu()


def _dtypes(device: jax.Device) -> list[str]:
    """The card's best 16-bit dtype, if it has one, and float32."""
    return [*architecture(device).tensor_cores[:1] * is_nvidia(device), "float32"]


def _print_versions(device: jax.Device) -> None:
    try:
        version = importlib.metadata.version("jax_cudnn_conv")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    print(f"jax_cudnn_conv {version}, JAX {jax.__version__}, Python {platform.python_version()}")
    if not is_nvidia(device):
        print(f"device: {device.device_kind}. JAX sees no NVIDIA GPU, so convolutions run in lax.")
        return
    row = architecture(device)
    print(
        f"device: {device.device_kind}, compute capability {device.compute_capability}, "
        f"routed as sm_{row.capability}"
    )
    for library in ("driver", *["cuDNN"] * bool(row.cudnn_dtypes), "NVRTC"):
        print("{} {} from {}".format(library, *native().library(library)))
    print(f"cache: {native().cache_folder() or 'none'}")
