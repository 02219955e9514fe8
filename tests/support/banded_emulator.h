// Takes the place of kernels/banded_intrinsics.cuh, with the layouts that the PTX manual gives.
#pragma once

#include "elements.cuh"
#include "shared_memory.cuh"

namespace {

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long both = static_cast<unsigned long long>(high) << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (both >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return word;
}

// Two sets of places, so that one meeting of the warp is enough for each exchange.
template <typename T>
const T* from_each_lane(const T& value) {
  static T exchange[2][1024];
  static bool turns[1024];
  T* all = exchange[turns[threadIdx.x] ^= 1];
  all[threadIdx.x] = value;
  __syncwarp();
  return all + threadIdx.x / 32 * 32;
}

template <bool TRANSPOSES, int COUNT>
void load_matrices(int at, unsigned* words) {
  const int* rows = from_each_lane(at);
  int outer = threadIdx.x % 32 / 4, inner = threadIdx.x % 4 * 2;
  for (int i = 0; i < COUNT; ++i) {
    auto entry = [&](int row, int column) -> unsigned {
      return shared<Words<16>>(rows[8 * i + row])->word[column / 2] >> column % 2 * 16 & 0xffff;
    };
    words[i] = TRANSPOSES ? entry(inner, outer) | entry(inner + 1, outer) << 16
                          : entry(outer, inner) | entry(outer, inner + 1) << 16;
  }
}

template <int DEPTH>
void multiply_matrices(float* sums, const unsigned* rows, const unsigned* columns) {
  struct Operands {
    float rows[4 * DEPTH], columns[2 * DEPTH];
  } own;
  for (int i = 0; i < 4 * DEPTH; ++i) own.rows[i] = Element::get(rows, i);
  for (int i = 0; i < 2 * DEPTH; ++i) own.columns[i] = Element::get(columns, i);
  const Operands* all = from_each_lane(own);
  int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8 * DEPTH; ++k) {
      sums[i] += all[row * 4 + k % 8 / 2].rows[k / 8 * 4 + i / 2 * 2 + k % 2] *
                 all[(column + i % 2) * 4 + k % 8 / 2].columns[k / 8 * 2 + k % 2];
    }
  }
}

}  // namespace
