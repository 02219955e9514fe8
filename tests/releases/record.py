"""Records what a release stores and promises, for test_releases.py. Run it on a GPU, once:

python -m tests.releases.record tests/releases/NAME
"""

import dataclasses
import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jax_cudnn_conv as jcc

from ..support.cases import Case, as_if_large

OPERATIONS = ("fprop", "dgrad", "wgrad", "bias_grad", "backward")
HALF = {"dtype": "bfloat16"}
DENSE = Case((2, 6, 5, 16), (3, 3), 24, **HALF)
DEPTHWISE = Case((2, 7, 6, 8), (3, 3), 8, groups=8, activation="relu", dtype="float16")


def step_of(case):
    return case.step, case.inputs()


def per_example(case, count):
    sets = [case.inputs(seed) for seed in range(count)]
    x, dy = (np.stack([one[i] for one in sets]) for i in (0, 3))
    return jax.vmap(case.step, (0, None, None, 0)), (x, *sets[0][1:3], dy)


# Each has a context in which to trace it, then a function and its inputs.
PROGRAMS = {
    "dense": (jcc.options, step_of(DENSE)),
    "kept": (jcc.options, step_of(DENSE.but(activation="gelu", strides=2, dtype="float32"))),
    "tf32": (
        lambda: jcc.options(deterministic=True),
        step_of(DENSE.but(activation="tanh", dtype="float32", precision="default", dilation=2)),
    ),
    "float64": (
        lambda: jcc.options(autotune=False, workspace_limit=2**20),
        step_of(Case((1, 3, 4, 3, 4), (2, 2, 3), 6, groups=2, dtype="float64")),
    ),
    "cudnn": (jcc.options, step_of(DENSE.but(activation="identity", implementation="cudnn"))),
    "forced": (lambda: jcc.options(engines={"fprop": "direct"}), step_of(DENSE.but(bias=False))),
    "depthwise": (jcc.options, step_of(DEPTHWISE)),
    "recomputed": (
        jcc.options,
        step_of(Case((2, 19, 8), (4,), 8, padding="CAUSAL", groups=8, activation="silu", **HALF)),
    ),
    "transposed": (
        as_if_large,
        step_of(Case((1, 4, 5, 32), (3, 3), 32, transposed=True, activation="silu", **HALF)),
    ),
    "copies": (as_if_large, per_example(Case((1, 3, 3, 8), (2, 2), 8, **HALF), 32)),
    "slices": (
        lambda: mock.patch("jax_cudnn_conv._lowering.slicing.MAX_BYTES", 50),
        step_of(Case((2, 7, 3), (3,), 3, groups=3, **HALF)),
    ),
}


def record_program(name, folder):
    context, (function, inputs) = PROGRAMS[name]
    allow = jax.export.DisabledSafetyCheck.custom_call
    checks = [allow(f"jax_cudnn_conv_{operation}_v1") for operation in OPERATIONS]
    with jax.enable_x64(name == "float64"):
        with context():
            exported = jax.export.export(jax.jit(function), disabled_checks=checks)(*inputs)
        results = exported.call(*inputs)
    (folder / f"{name}.exported").write_bytes(exported.serialize())
    arrays = {
        f"{kind}{i}": np.asarray(array, np.float64)
        for kind, tree in (("input", inputs), ("result", results))
        for i, array in enumerate(jax.tree.leaves(tree))
    }
    np.savez_compressed(folder / f"{name}.npz", **arrays)


def interface():
    def parameters(function):
        return [
            [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(function).parameters.values()
        ]

    (row,) = jcc.explain(jcc.conv, np.ones((1, 4, 1), "float32"), np.ones((1, 1, 1), "float32"))
    return {
        "functions": {name: parameters(getattr(jcc, name)) for name in jcc.__all__},
        "explain": [field.name for field in dataclasses.fields(row)],
    }


def record_cache(cache, folder):
    """Every plan, and the smallest kernels."""
    entries = sorted(cache.iterdir(), key=lambda path: path.stat().st_size)
    plans = [path for path in entries if b"\nplan " in path.read_bytes()[:40]]
    folder.mkdir(parents=True)
    for path in plans + [path for path in entries if path not in plans][:3]:
        shutil.copy(path, folder)


def main(folder):
    assert jax.default_backend() == "gpu"
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No paths in the programs.
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_CUDNN_CONV_CACHE_DIR"] = cache
        cached = ["dense", "depthwise"]
        for name in cached:
            record_program(name, folder)
        record_cache(Path(cache, "v1"), folder / "cache/v1")
        for name in PROGRAMS.keys() - cached:
            record_program(name, folder)
        (folder / "interface.json").write_text(json.dumps(interface()) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
