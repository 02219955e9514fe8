"""Runs the GPU's lowering on the CPU: the same rewrites and custom calls, with NumPy behind."""

import ctypes
import traceback
from contextlib import contextmanager
from functools import cache, partial
from math import prod
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jax_cudnn_conv._primitives import common
from jax_cudnn_conv._runtime import TARGETS

from . import reference
from .calls import buffers, described
from .compiler import load_library

# (problem, slices) for each call that has run on a device.
calls = []
_errors = []
_depth = 0


def _buffers(layout, count):
    position = 0
    for _ in range(count):
        address, rank = layout[position : position + 2]
        yield address, tuple(layout[position + 2 : position + 2 + rank])
        position += 2 + rank


def _solve(text, operand_count, result_count, layout):
    problem, (inputs, outputs) = described(text), buffers(text)
    *given, (_, workspace) = _buffers(layout, operand_count + result_count)
    slices = workspace[0]
    assert prod(workspace) >= problem["workspace"]
    arrays = {}
    # The native module's own parser says which buffers it would accept.
    for (address, shape), (role, (wanted, dtype)) in zip(
        given, (inputs | outputs).items(), strict=True
    ):
        assert shape == (slices, *wanted)
        memory = (ctypes.c_char * (prod(shape) * jnp.dtype(dtype).itemsize)).from_address(address)
        arrays[role] = np.frombuffer(memory, jnp.dtype(dtype)).reshape(shape)
    calls.append((problem, slices))
    with np.errstate(all="ignore"):
        for i in range(slices):
            values = reference.solve(problem, {role: arrays[role][i] for role in inputs})
            for role in outputs:
                arrays[role][i] = values[role]


@ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int64)
)
def _solver(text, *arguments):
    try:
        _solve(text.decode(), *arguments)
    except Exception:
        _errors.append(ctypes.create_string_buffer(traceback.format_exc().encode()))
        return ctypes.addressof(_errors[-1])
    return None


@cache
def _register():
    source = Path(__file__).with_suffix(".cc").read_text()
    library = load_library({"main.cc": source}, f"-I{jax.ffi.include_dir()}")
    library.set_solver(_solver)
    for target in TARGETS.values():
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library.stand_in), platform="cpu")
    return library


def _lower_on_cpu_with(rule_for):
    for primitive in common.GPU_FORMS:
        mlir.register_lowering(primitive, rule_for(primitive), platform="cpu")
    jax.clear_caches()


@contextmanager
def installed():
    global _depth
    _register()
    _lower_on_cpu_with(common.gpu_lowering)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if _depth == 0:
            _lower_on_cpu_with(lambda p: partial(common.lower_through, common.OTHER_FORMS[p]))
