"""Runs stencil.cu and hopper.cu on the CPU, in bfloat16 or float32, so CI checks their indexing."""

import ctypes
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv._runtime import native

from .compiler import load_library
from .platforms import KERNELS

_STENCIL_ENTRY = """
extern "C" int emulate(int blocks, const char** starts, const char** ends, float* partials) {
  for (int i = 0; i < 5; ++i) readable.emplace_back(starts[i], ends[i]);
  Tensors tensors;
  std::memcpy(&tensors, starts, sizeof tensors);
  return run_grid(blocks, THREADS, [&] { stencil(tensors, partials); });
}
"""
_HOPPER_ENTRY = """
extern "C" int emulate(int blocks, const Tensors* tensors, const char** ends) {
  readable = {{(char*)tensors->weights, ends[0]}, {(char*)tensors->bias, ends[1]}};
  std::memset(shared_bytes, 0xff, SHARED_BYTES);
  return run_grid(blocks, THREADS, [&] { hopper(*tensors); });
}
"""
_GUARD = 256
_BLOCKS = 2


def _guarded(shape, dtype):
    whole = np.full(np.prod(shape) + 2 * _GUARD, np.nan, dtype)
    return whole[_GUARD:-_GUARD].reshape(shape), whole


def _assert_guards_hold(*guarded):
    for _, whole in guarded:
        assert np.isnan(np.r_[whole[:_GUARD], whole[-_GUARD:]]).all(), "a write is out of bounds"


def _bounds(array):
    return (0, 0) if array is None else (array.ctypes.data, array.ctypes.data + array.nbytes)


def _build(source, *flags):
    files = {name: path.read_text() for name, path in KERNELS.items()}
    files["intrinsics.cuh"] = Path(__file__).with_suffix(".h").read_text()
    files["hopper_intrinsics.cuh"] = Path(__file__).with_name("hopper_emulator.h").read_text()
    return load_library(files | {"main.cc": source}, "-fno-gnu-unique", "-D__device__=", *flags)


def _split_sums(partials, shapes):
    sums = np.split(partials.sum(0), np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    return [part.reshape(shape) for part, shape in zip(sums, shapes)]


def _by_role(problem, operands):
    """The images that are multiplied, then the saved result, the weights and the bias."""
    images = list(operands)
    bias = images.pop() if problem.get("bias") else None
    saved = images.pop(1) if len(images) == 4 else None
    weights = None if problem["op"] == "wgrad" else images.pop()
    return images, saved, weights, bias


def run_stencil(text, kernel, operands):
    """The call's results from one configuration of `native().stencil_kernels`."""
    p = json.loads(text)
    op, dtype = p["op"], jnp.dtype(p["dtype"])
    shapes = native().buffer_shapes(text)[1]
    operands, saved, weights, bias = _by_role(p, operands)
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
    starts, ends = zip(*map(_bounds, tensors))

    library = _build(kernel["source"] + _STENCIL_ENTRY)
    pointers = ctypes.c_void_p * 7
    address = ctypes.c_void_p(partials[0].ctypes.data)
    blocks = _BLOCKS * kernel["variants"]
    assert library.emulate(blocks, pointers(*starts), pointers(*ends), address) == 0, "bad loads"

    _assert_guards_hold(*outputs, partials)
    return [view for view, _ in outputs] + _split_sums(partials[0], shapes[written:])


def run_hopper(text, kernel, operands):
    """The same for `native().hopper_kernels`. Without writers, dz takes the place of dx."""
    p = json.loads(text)
    op, dtype = p["op"], jnp.dtype(p["dtype"])
    shapes = native().buffer_shapes(text)[1]
    operands, saved, weights, bias = _by_role(p, operands)
    if op == "backward" and not kernel["writes"]:
        shapes[0] = operands[0].shape
    dy = operands[0]
    if len(operands) == 2 and kernel["dy_is_source"] == (op == "wgrad"):
        operands.reverse()
    source, partner = [*operands, None][:2]

    has_partials = op in ("wgrad", "backward") and "copies" not in p
    written = int(op == "backward") if has_partials else len(shapes)
    outputs = [_guarded(shape, dtype) for shape in shapes[:written]]
    width = sum(np.prod(shape) for shape in shapes[written:])
    partials = _guarded((kernel["workers"], width), np.float32)
    target, preactivation = [*(view for view, _ in outputs), None, None][:2]
    if op == "backward" and not kernel["writes"] and saved is None:
        target[:] = dy

    # As Tensors in hopper_tiles.cuh.
    views = np.reshape(kernel["views"], (2, -1))
    maps = [(source, 0), (partner, 1), (saved, 1 - kernel["dy_is_source"]), (target, 1)]
    fields = [n for array, side in maps for n in (_bounds(array)[0], *views[side])]
    others = (weights, bias, target, preactivation, partials[0] if has_partials else target)
    tensors = np.array(fields + [_bounds(array)[0] for array in others], np.int64)
    ends = np.array([_bounds(weights)[1], _bounds(bias)[1]], np.int64)
    head = f"constexpr int LANES = 32, SHARED_BYTES = {kernel['shared_bytes']};\n"
    library = _build(head + kernel["source"] + _HOPPER_ENTRY, "-O1")
    faults = library.emulate(kernel["workers"] * kernel["variants"], tensors.ctypes, ends.ctypes)
    assert faults == 0, "bad loads, or a wait that never ends"

    _assert_guards_hold(*outputs, partials)
    return [view for view, _ in outputs] + _split_sums(partials[0], shapes[written:])
