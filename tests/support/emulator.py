"""Runs cuda/kernels/stencil.cu on the CPU, in bfloat16 or float32, so CI checks its indexing."""

import ctypes
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv._runtime import native

from .compiler import load_library
from .platforms import ROOT

_ENTRY = """
extern "C" int emulate(int blocks, const char** starts, const char** ends, float* partials) {
  for (int i = 0; i < 5; ++i) readable.emplace_back(starts[i], ends[i]);
  Tensors tensors;
  std::memcpy(&tensors, starts, sizeof tensors);
  return run_grid(blocks, THREADS, [&] { stencil(tensors, partials); });
}
"""
_GUARD = 256
_BLOCKS = 2


def _guarded(shape, dtype):
    whole = np.full(np.prod(shape) + 2 * _GUARD, np.nan, dtype)
    return whole[_GUARD:-_GUARD].reshape(shape), whole


def run_stencil(text, kernel, operands):
    """The call's results from one configuration of `native().stencil_kernels`."""
    p = json.loads(text)
    op, dtype = p["op"], jnp.dtype(p["dtype"])
    shapes = native().buffer_shapes(text)[1]
    operands = list(operands)
    bias = operands.pop() if p.get("bias") else None
    saved = operands.pop(1) if len(operands) == 4 else None
    weights = None if op == "wgrad" else operands.pop()
    if op == "wgrad" and kernel["transposed"]:
        operands.reverse()
    source, partner = [*operands, None][:2]

    written = {"wgrad": 0, "backward": 1}.get(op, len(shapes))
    outputs = [_guarded(shape, dtype) for shape in shapes[:written]]
    widths = [np.prod(shape) for shape in shapes[written:]]
    partials = _guarded((_BLOCKS, sum(widths)), np.float32)
    tensors = [source, saved, partner, weights, bias, *(view for view, _ in outputs), None, None][
        :7
    ]
    starts = [0 if t is None else t.ctypes.data for t in tensors]
    ends = [0 if t is None else t.ctypes.data + t.nbytes for t in tensors]

    files = {path.name: path.read_text() for path in (ROOT / "cuda/kernels").iterdir()}
    files["intrinsics.cuh"] = Path(__file__).with_suffix(".h").read_text()
    library = load_library(files | {"main.cc": kernel["source"] + _ENTRY}, "-fno-gnu-unique")
    pointers = ctypes.c_void_p * 7
    address = ctypes.c_void_p(partials[0].ctypes.data)
    blocks = _BLOCKS * kernel["variants"]
    assert library.emulate(blocks, pointers(*starts), pointers(*ends), address) == 0, "bad loads"

    for _, whole in (*outputs, partials):
        assert np.isnan(np.r_[whole[:_GUARD], whole[-_GUARD:]]).all(), "a write is out of bounds"
    sums = np.split(partials[0].sum(0), np.cumsum(widths)[:-1])
    return [view for view, _ in outputs] + [s.reshape(n) for s, n in zip(sums, shapes[written:])]
