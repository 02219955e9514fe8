"""The emulator's own arithmetic, and that it notices what would go wrong on a GPU."""

import jax.numpy as jnp
import numpy as np
import pytest

from .compiler import load_library

KERNELS = {
    "load": ("load_or_zero<8>(memory + 8, true, words);", 0),
    "unwanted_load": ("load_or_zero<8>(nullptr, false, words);", 0),
    "load_past_the_end": ("load_or_zero<8>(memory + 16, threadIdx.x == 0, words);", 2),
    "misaligned_load": ("load_or_zero<8>(memory + 4, threadIdx.x == 0, words);", 2),
    "early_return": ("if (threadIdx.x % 3 == 0) return; __syncthreads(); __syncthreads();", 0),
    "shuffle": ("faults += __shfl_xor_sync(~0u, threadIdx.x, 4) != (threadIdx.x ^ 4);", 0),
    "shuffle_without_a_lane": ("if (threadIdx.x) __shfl_xor_sync(~0u, 0, 1);", 1),
    "barrier": ("if (!threadIdx.x) init_barrier(8, blockDim.x); __syncthreads();"
                "arrive(8); wait(8, 0);", 0),
    "endless_wait": ("if (!threadIdx.x) init_barrier(8, 1); __syncthreads(); wait(8, 0);", 1),
    "past_shared_memory": ("if (!threadIdx.x) shared<float>(SHARED_BYTES);", 2),
}  # fmt: skip
SOURCE = """
constexpr int LANES = 32, SHARED_BYTES = 64;
#include "emulator.h"
struct Element { static float get(const unsigned*, int) { return 0; } };
template <int BYTES> struct Words { unsigned word[BYTES / 4]; };
#include "hopper_emulator.h"

alignas(16) char memory[20];
unsigned words[2];

extern "C" void convert(int count, const float* values, unsigned* half, unsigned* brain) {
  for (int i = 0; i < count; ++i) {
    half[i] = pack_float16(values[i], 0), brain[i] = pack_bfloat16(0, values[i]) >> 16;
  }
}
extern "C" void widen(float* values) {
  for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = float_from_half(bits);
}
""" + "".join(
    f'extern "C" int {name}() {{ readable = {{{{memory, memory + 20}}}};'
    f"return run_grid(2, 1024, [] {{ {body} }}); }}"
    for name, (body, _) in KERNELS.items()
)
EVERY_16_BITS = np.arange(1 << 16, dtype=np.uint16)


@pytest.fixture(scope="module")
def library():
    headers = {"elements.cuh": "", "shared_memory.cuh": '#include "shared_emulator.h"'}
    return load_library({"main.cc": SOURCE} | headers, "-I.")


@pytest.mark.parametrize("name", KERNELS)
def test_the_count_of_faults(library, name):
    assert library[name]() == KERNELS[name][1]


def test_every_float16_widens_exactly(library):
    found = np.empty(1 << 16, np.float32)
    library.widen(found.ctypes)
    np.testing.assert_array_equal(found, EVERY_16_BITS.view(np.float16))


def test_rounding_at_and_beside_every_tie(library):
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    results = np.empty((2, values.size), np.uint32)
    library.convert(values.size, values.ctypes, *(row.ctypes for row in results))
    for bits, dtype in zip(results, (np.float16, jnp.bfloat16)):
        with np.errstate(all="ignore"):
            found, expected = bits.astype(np.uint16).view(dtype), values.astype(dtype)
            np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))
