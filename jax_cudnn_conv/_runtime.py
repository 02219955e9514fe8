"""Loads the native module and registers its handlers. CUDA libraries open when a call runs."""

import atexit
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import jax

from ._model.architectures import ARCHITECTURES, EXPORTED, PORTABLE, Architecture, architecture_of

# Stored programs name these targets and carry this version; see docs/formats.md before changing it.
FORMAT_VERSION = 2
# Users list the targets by name to export them, so the names outlast a version of the format.
TARGETS = {
    op: f"jax_cudnn_conv_{op}_v1" for op in ("fprop", "dgrad", "wgrad", "bias_grad", "backward")
}

_LIBRARY_FOLDERS = ("cudnn/lib", "cu13/lib", "cuda_nvrtc/lib")


def _imitated() -> Architecture | None:
    """The developer's switch, which stands one card in for an earlier one."""
    setting = os.environ.get("JAX_CUDNN_CONV_ARCHITECTURE", "")
    rows = {"": None} | {str(capability): row for capability, row in ARCHITECTURES.items()}
    if setting not in rows:
        raise ValueError(
            f"JAX_CUDNN_CONV_ARCHITECTURE must be one of {list(ARCHITECTURES)}, got {setting!r}"
        )
    return rows[setting]


IMITATED = _imitated()


def library_folders() -> list[str]:
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    return [f"{root}/{part}" for root in roots for part in _LIBRARY_FOLDERS]


def _load() -> ModuleType | ImportError:
    try:
        module = importlib.import_module("._native", __package__)
    except ImportError as error:
        return error
    module.set_library_folders(library_folders())
    module.set_kernel_folder(str(Path(str(module.__file__)).with_name("kernels")))
    if IMITATED:
        module.imitate(IMITATED.capability, IMITATED.shared_bytes)
    for target in TARGETS.values():
        jax.ffi.register_ffi_target(target, module.handlers(), platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    atexit.register(module.wait_for_planning)
    return module


_loaded = _load()


def native() -> ModuleType:
    if isinstance(_loaded, ImportError):
        raise RuntimeError(
            f"jax_cudnn_conv's native module is not available to {sys.executable} ({_loaded}). "
            'Build it on Linux with `pip install ".[cuda13]"` (or cuda12) in the checkout, '
            'or pass implementation="xla" to run in lax.'
        ) from _loaded
    return _loaded


def has_native() -> bool:
    return not isinstance(_loaded, ImportError)


def is_nvidia(device: jax.Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def architecture(device: jax.Device, exported: bool = False) -> Architecture:
    if IMITATED:
        return IMITATED
    if exported:
        return EXPORTED
    if not is_nvidia(device):
        return PORTABLE
    return architecture_of(int(device.compute_capability.replace(".", "")))


def require_native_on_gpu() -> None:
    """A machine without a GPU may lower for one, as `jax.export` does, with no native module."""
    if not has_native() and is_nvidia(jax.local_devices()[0]):
        native()


def compile_ahead(problem: str) -> None:
    """Starts on a call's kernels, so that they compile while XLA compiles the rest."""
    if is_nvidia(device := jax.local_devices()[0]):
        native().compile_ahead(device.local_hardware_id, problem)
