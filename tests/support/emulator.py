"""Runs our kernels on the CPU, so that CI checks their indexing.

Each function takes a call's problem and its inputs by role, and gives its outputs by role.
"""

from functools import partial
from math import prod
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv._model.steps import MAX_STEPS
from jax_cudnn_conv._runtime import native

from .calls import buffers, described
from .compiler import load_library
from .platforms import KERNELS

_ENTRY = """
template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const void* const* arguments) {
  [&]<size_t... I>(Indices<I...>) {
    kernel(*static_cast<const Parameters*>(arguments[I])...);
  }(Indices<__integer_pack(sizeof...(Parameters))...>{});
}

extern "C" int emulate(int blocks, int threads, const void* const* arguments, char** bounds) {
  for (readable.clear(); *bounds; bounds += 2) readable.emplace_back(bounds[0], bounds[1]);
  return run_grid(blocks, threads, [&] { launch(KERNEL, arguments); });
}
"""
_OWN = {
    "intrinsics.cuh": "emulator.h",
    "shared_memory.cuh": "shared_emulator.h",
    "hopper_intrinsics.cuh": "hopper_emulator.h",
    "banded_intrinsics.cuh": "banded_emulator.h",
}
_SUMMED = ("w", "dw", "gradient0", "moments")
_GUARD = 256
_BLOCKS = 2
_PASS_THREADS = 256
_NORM_THREADS = 128


class _Memory:
    """Inputs that a kernel may load from, and outputs between guards that it must leave alone."""

    def __init__(self, text, inputs):
        self.problem, self.inputs, self._guarded = described(text), inputs, []
        self.outputs = {role: self.new(*kind) for role, kind in buffers(text)[1].items()}
        self.all = self.inputs | self.outputs

    def new(self, shape, dtype):
        self._guarded.append(np.full(prod(shape) + 2 * _GUARD, np.nan, jnp.dtype(dtype)))
        return self._guarded[-1][_GUARD:-_GUARD].reshape(shape)

    def addresses(self, *roles):
        return [_address(self.all.get(role)) for role in roles]

    def written(self, result):
        """As `target` and `kept` in hopper_tiles.cuh."""
        return self.addresses(*(("gated", result) if "gated" in self.all else (result, "saved")))

    def of_steps(self, prefix):
        return self.addresses(*(f"{prefix}{i}" for i in range(MAX_STEPS)))

    def launch(self, name, source, blocks, threads, *arguments, flags=()):
        """An argument is a NumPy value, bytes, or a list of the 64-bit fields of a struct."""
        files = {file: path.read_text() for file, path in KERNELS.items()}
        files |= {file: Path(__file__).with_name(own).read_text() for file, own in _OWN.items()}
        files["main.cc"] = source + "template <size_t...> struct Indices {};" + _ENTRY
        library = load_library(
            files, "-fno-gnu-unique", "-D__device__=", f"-DKERNEL={name}", *flags
        )
        held = [
            np.frombuffer(a, np.uint8) if isinstance(a, bytes) else np.array(a) for a in arguments
        ]
        bounds = [n for x in self.inputs.values() for n in (_address(x), _address(x) + x.nbytes)]
        pointers = [
            np.array(values, np.int64) for values in (list(map(_address, held)), [*bounds, 0])
        ]
        faults = library.emulate(blocks, threads, *(array.ctypes for array in pointers))
        assert faults == 0, "bad loads, or a wait that never ends"
        for whole in self._guarded:
            assert np.isnan(np.r_[whole[:_GUARD], whole[-_GUARD:]]).all(), (
                "a write is out of bounds"
            )

    def sums(self):
        """The outputs that a gathering kernel leaves as partial sums."""
        return [self.outputs[role] for role in _SUMMED if role in self.outputs]

    def total(self, partials):
        parts = np.split(partials.sum(0), np.cumsum([array.size for array in self.sums()]))
        for array, part in zip(self.sums(), parts):
            array[:] = part.reshape(array.shape)


def _address(array):
    return 0 if array is None else array.ctypes.data


def _with_lanes(source):
    return "constexpr int LANES = 32;\n" + source


def _run_sided(text, kernel, inputs, workers, launch):
    memory = _Memory(text, inputs)
    source, other = "yx" if kernel["transposed"] else "xy"
    target = "dx" if memory.problem["op"] == "backward" else other
    tensors = memory.addresses(source, "saved", other, "w", target, "saved")
    partials = memory.new((workers, sum(array.size for array in memory.sums())), "float32")
    tensors += memory.of_steps("operand")
    launch(memory, workers * kernel["variants"], tensors, _address(partials))
    if "moments" in memory.outputs:
        _total_moments(memory, partials)
    else:
        memory.total(partials)
    return memory.outputs


def run_stencil(text, kernel, inputs):
    """For one configuration of `native().stencil_kernels`."""

    def launch(memory, blocks, *arguments):
        memory.launch("stencil", kernel["source"], blocks, kernel["threads"], *arguments)

    return _run_sided(text, kernel, inputs, _BLOCKS, launch)


def run_banded(text, kernel, inputs):
    """For one of `native().banded_kernels`."""
    launch = partial(_start_on_poison, "banded", kernel)
    return _run_sided(text, kernel, inputs, kernel["workers"], launch)


def run_hopper(text, kernel, inputs):
    """For one of `native().hopper_kernels`. A backward without writers gives dz in place of dx."""
    memory = _Memory(text, inputs)
    backward = memory.problem["op"] == "backward"
    if "dx" in memory.outputs and not kernel["writes"]:
        del memory.outputs["dx"]
        if "saved" in inputs:
            memory.outputs["dz"] = memory.all["dz"] = memory.new(
                inputs["y"].shape, inputs["y"].dtype
            )
    source, other = "yx" if kernel["dy_is_source"] else "xy"
    summed = memory.problem["copies"] == 1
    partials = memory.new((kernel["workers"], sum(a.size for a in memory.sums())), "float32")

    # As Tensors in hopper_tiles.cuh.
    views = np.reshape(kernel["views"], (2, -1))
    maps = [(source, 0), (other, 1), ("saved", 1 - kernel["dy_is_source"]), ("dz", 1)]
    tensors = [n for role, side in maps for n in (*memory.addresses(role), *views[side])]
    tensors += memory.addresses("w") + memory.written("dx" if backward else other)
    tensors += [_address(partials if summed else memory.outputs["w"])]
    tensors += _operands_back(memory) if backward else memory.of_steps("operand")
    _start_on_poison("hopper", kernel, memory, kernel["workers"] * kernel["variants"], tensors)
    if "moments" in memory.outputs:
        _total_moments(memory, partials)
    elif summed:
        memory.total(partials)
    return memory.outputs


def _operands_back(memory):
    p = memory.problem
    roles = ["x"] * len(p["prologue"]) + ["carried"] * ("carried" in memory.inputs)
    roles += ["x"] * len(p.get("made_by", ()))
    return memory.addresses(*roles, *[None] * (MAX_STEPS - len(roles)))


def _total_moments(memory, partials):
    moments = memory.outputs["moments"]
    moments[:] = partials.reshape(*moments.shape[:-1], -1, moments.shape[-1]).sum(-2)


def run_streamed(text, kernel, inputs):
    """For one of `native().streamed_kernels`."""
    memory, threads = _Memory(text, dict(inputs)), 256
    source, target = "xy" if memory.problem["op"] == "fprop" else "yx"
    weights = memory.new((kernel["arranged_bytes"] // inputs["w"].itemsize,), inputs["w"].dtype)
    grid = -(-weights.nbytes // 16 // threads), threads
    arguments = _address(inputs["w"]), _address(weights)
    memory.launch("arrange", _with_shared_memory(kernel), *grid, *arguments)
    memory.inputs["arranged"] = weights
    tensors = [*memory.addresses(source), *np.ravel(kernel["views"][0])] * 4
    width = memory.problem["features" if target == "y" else "channels"]
    partials = memory.new((2, kernel["rows"], width), "float32")
    tensors += [_address(weights), *memory.written(target), _address(partials)]
    tensors += memory.of_steps("operand")
    _start_on_poison("streamed", kernel, memory, kernel["blocks"], tensors)
    if "moments" in memory.outputs:
        _total_moments(memory, partials)
    return memory.outputs


def _with_shared_memory(kernel):
    return _with_lanes(
        f"constexpr int SHARED_BYTES = {kernel['shared_bytes']};\n{kernel['source']}"
    )


def _start_on_poison(name, kernel, memory, blocks, tensors, *partials):
    """Shared memory starts as NaNs."""
    start = f"""
        void start(const Tensors tensors {", float* partials" * len(partials)}) {{
          if (blockIdx.x + threadIdx.x == 0) std::memset(shared_bytes, 0xff, SHARED_BYTES);
          __syncthreads();
          {name}(tensors {", partials" * len(partials)});
        }}
    """
    text = _with_shared_memory(kernel) + start
    memory.launch("start", text, blocks, kernel["threads"], tensors, *partials, flags=["-O1"])


def run_step_pass(text, inputs, linear):
    """The epilogue of an fprop or a dgrad, in place on its bare result."""
    memory, kernel = _Memory(text, inputs), native().pass_kernel(text, 2**30)
    result = next(iter(memory.outputs.values()))
    result[:] = linear
    pointers = _address(result), _address(result), *memory.addresses("saved")
    arguments = kernel["grid"], *pointers, memory.of_steps("operand")
    memory.launch(
        "pass", _with_lanes(kernel["source"]), kernel["blocks"], _PASS_THREADS, *arguments
    )
    return memory.outputs


def run_pullback(text, inputs):
    memory, kernel = _Memory(text, inputs), native().pass_kernel(text, _BLOCKS)
    p = memory.problem
    summed = [f"gradient{i}" for i, s in enumerate(p["epilogue"]) if s.get("extent") != "full"]
    summed = [memory.outputs[role] for role in summed if role in memory.outputs]
    shape = len(summed), kernel["matrices"], kernel["partials"] // p["features"], p["features"]
    partials = memory.new(shape, _sum_dtype(p))
    tensors = [*memory.addresses("y", "saved", "dz"), _address(partials)]
    tensors += memory.of_steps("operand") + memory.of_steps("gradient")
    source = _with_lanes(kernel["source"])
    memory.launch("pass", source, kernel["blocks"], _PASS_THREADS, kernel["grid"], tensors)
    if summed:
        _sum_partials(memory, text, partials, summed)
    return memory.outputs


def run_norm(text, inputs):
    memory = _Memory(text, inputs)
    p = memory.problem
    summed = [memory.outputs[role] for role in sorted(memory.outputs) if "gradient" in role]
    partials = memory.new((len(summed), p["batch"], _BLOCKS, p["features"]), "float32")
    tensors = [*memory.addresses("x", "y", "dx"), _address(partials), *memory.of_steps("operand")]
    tensors += [*p["y_size"], _BLOCKS, np.float64(p.get("epsilon", 0)).view(np.int64)]
    source = _with_lanes(native().norm_kernel(text))
    memory.launch("norm_pass", source, p["batch"] * _BLOCKS, _NORM_THREADS, tensors)
    if summed:
        _sum_partials(memory, text, partials, summed)
    return memory.outputs


def _sum_dtype(problem):
    return "float64" if problem["dtype"] == "float64" else "float32"


def _run_helper(memory, text, name, blocks, *arguments):
    memory.launch(
        name, _with_lanes(native().helpers_kernel(text)), blocks, _PASS_THREADS, *arguments
    )


def _sum_partials(memory, text, partials, totals, columns=8):
    runs, matrices, rows, width = partials.shape
    sizes = np.int32([rows, width, columns, matrices, totals[0].size // matrices])
    to = [(_address(array), array.dtype != memory.problem["dtype"]) for array in totals]
    to += [(0, 0)] * (MAX_STEPS - len(to))
    blocks = runs * matrices * -(-width // columns)
    _run_helper(memory, text, "sum_partials", blocks, _address(partials), *sizes, to)


def sum_partials(text, partials, split, dtypes, columns):
    """Of one (rows, width) matrix: the totals before column `split`, and the rest."""
    memory, sizes = _Memory(text, {}), (split, partials.shape[1] - split)
    head, tail = (memory.new((size,), dtype) for size, dtype in zip(sizes, dtypes))
    _sum_partials(memory, text, partials[None, None], (head, tail), columns)
    return head, tail


def transpose(text, array):
    """Exchanges axes 1 and 2."""
    memory, (matrices, rows, columns) = _Memory(text, {}), array.shape
    result = memory.new((matrices, columns, rows), array.dtype)
    blocks = matrices * -(-rows // 32) * -(-columns // 32)
    _run_helper(memory, text, "transpose", blocks, _address(array), _address(result), rows, columns)
    return result


def transpose_lines(text, array):
    """Exchanges axes 0 and 1."""
    memory, (rows, columns, width) = _Memory(text, {}), array.shape
    result = memory.new((columns, rows, width), array.dtype)
    sizes = np.int32([rows, columns, width * array.itemsize // 16])
    blocks = -(-array.nbytes // 16 // _PASS_THREADS)
    _run_helper(memory, text, "transpose_lines", blocks, _address(array), _address(result), *sizes)
    return result


def run_gate_pass(text, z):
    memory = _Memory(text, {"z": z})
    product = memory.outputs["gated"]
    arguments = _address(z), _address(product), product.size, product.shape[-1]
    blocks = -(-product.nbytes // 16 // _PASS_THREADS)
    source = _with_lanes(native().gate_kernel(text))
    memory.launch("gate_pass", source, blocks, _PASS_THREADS, *arguments)
    return {"gated": product}


def run_direct(text, inputs):
    memory, kernel = _Memory(text, inputs), native().direct_kernel(text)
    for role in memory.outputs.keys() - {"saved"}:
        result = memory.outputs[role]
        arguments = [kernel["shape"], *memory.addresses("x", "w", "y"), memory.of_steps("operand")]
        arguments += [_address(result), *memory.addresses("saved"), *[result.size] * 2]
        arguments += [kernel["terms"], result.shape[-1] * (role == "gated")]
        memory.launch("direct", _with_lanes(kernel["source"]), 3, 4, *arguments)
    return memory.outputs
