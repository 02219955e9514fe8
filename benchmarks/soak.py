"""Runs many shapes and then many steps, and fails if host or GPU memory keeps growing."""

import argparse
import ctypes
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

import jax_cudnn_conv as jcc

from .first_calls import host_noise
from .layer import Layer

# Growth allowed, in MiB: over the second half of the shapes, for each, and over all the steps.
_PER_SHAPE, _FOR_STEPS = 2, 32


def _mebibytes() -> np.ndarray:
    """Of this process, on the host and on the GPU."""
    jax.clear_caches()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Compiling leaves much freed memory in malloc's hands.
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    if jax.default_backend() != "gpu":
        return np.array([host, 0])
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return np.array([host, float(used[str(os.getpid())])])


def _run(index: int, steps: int = 1) -> None:
    groups = 32 if index % 20 == 1 else 1
    layer = Layer("", "", (2, 8 + index % 25, 8 + index // 25, 32), (3, 3), 32, groups=groups)
    inputs = jax.device_put([host_noise(t.shape, t.dtype, 0) for t in layer.types()])
    with jcc.options(autotune=index % 20 == 0):
        step = jax.jit(layer.step("ours", "train")).lower(*inputs).compile()
    for _ in range(steps):
        results = step(*inputs)
    jax.block_until_ready(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=500)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    marks, half = [], args.shapes // 2

    def mark(label: str) -> None:
        marks.append(_mebibytes())
        print("{}: host {:.0f} MiB, GPU {:.0f} MiB".format(label, *marks[-1]), flush=True)

    with ThreadPoolExecutor(8) as pool:
        for first, end in ((0, half), (half, args.shapes)):
            list(pool.map(_run, range(first, end)))
            mark(f"{end} shapes")
    _run(0, args.steps)
    mark(f"{args.steps} steps")
    bounded = (np.diff(marks, axis=0).max(1) <= (_PER_SHAPE * half, _FOR_STEPS)).all()
    print("OK" if bounded else "FAILED: memory grew")
    return 0 if bounded else 1


if __name__ == "__main__":
    sys.exit(main())
