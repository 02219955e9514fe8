// Takes the place of kernels/hopper_intrinsics.cuh. Copies and products happen at once, with the
// layouts that the PTX manual gives.
#pragma once

#include "elements.cuh"
#include "shared_memory.cuh"

#define __grid_constant__

namespace {

struct TensorMap {
  char* address;
  long sizes[5], box[5], steps[5];
};

struct Corner {
  int at[5];
};

struct Matrix {
  int start, line_bytes, group_stride, across_stride;

  Matrix shifted(int bytes) const {
    return {start + bytes, line_bytes, group_stride, across_stride};
  }
};

int swizzled(int offset, int line_bytes) { return offset ^ (offset >> 3 & (line_bytes - 16)); }

int warpgroup_index() { return threadIdx.x / 128; }
template <int COUNT>
void sync_team(int team = 0) {
  meetings.teams[team].arrive_and_wait(COUNT);
}

struct Barrier {
  int arrivals, pending, bytes, phase;
} barriers[SHARED_BYTES / 8 + 1];

Barrier& barrier_at(int at) { return barriers[shared<long>(at) - shared<long>(0)]; }

void init_barrier(int at, int arrivals) { barrier_at(at) = {arrivals, arrivals}; }

Barrier& initialised_barrier(int at) {
  faults += !barrier_at(at).arrivals;
  return barrier_at(at);
}

void advance(int at, int arrivals, int bytes) {
  Barrier& barrier = initialised_barrier(at);
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.arrivals, ++barrier.phase;
}

void arrive(int at) { advance(at, 1, 0); }
void arrive_expecting(int at, int bytes) { advance(at, 1, bytes); }

void wait(int at, int parity) {
  const int& phase = initialised_barrier(at).phase;
  while (phase % 2 == parity) Fibers::active->wait_for_change(phase);
}

// Calls move(in shared memory, in the tensor or null) for each element, and returns the bytes.
template <typename Move>
int for_each_element(const TensorMap& map, Corner corner, int start, Move move) {
  int count = 1;
  for (int axis = 0; axis < 5; ++axis) count *= map.box[axis] / map.steps[axis];
  for (long length : map.box) faults += length > 256;
  faults += start % 1024 != 0;
  for (int i = 0; i < count; ++i) {
    long rest = i, index = 0, stride = 1;
    bool inside = true;
    for (int axis = 0; axis < 5; stride *= map.sizes[axis++]) {
      long length = map.box[axis] / map.steps[axis];
      long at = corner.at[axis] + rest % length * map.steps[axis];
      inside &= at >= 0 && at < map.sizes[axis];
      rest /= length, index += at * stride;
    }
    move(shared<Element>(swizzled(start + i * sizeof(Element), map.box[0] * sizeof(Element))),
         inside ? reinterpret_cast<Element*>(map.address) + index : nullptr);
  }
  return count * sizeof(Element);
}

void load_box(const TensorMap& map, Corner corner, int to, int barrier) {
  auto load = [](Element* near, Element* far) { *near = far ? *far : Element{}; };
  advance(barrier, 0, -for_each_element(map, corner, to, load));
}

void load_bytes(const void* from, int bytes, int to, int barrier) {
  for (int i = 0; i < bytes; i += 16)
    load_or_zero<16>(static_cast<const char*>(from) + i, true, *shared<unsigned[4]>(to + i));
  advance(barrier, 0, -bytes);
}

void store_box(const TensorMap& map, Corner corner, int from) {
  for_each_element(map, corner, from, [](Element* near, Element* far) {
    if (far) *far = *near;
  });
}

namespace product {

constexpr int DEPTH = 32 / sizeof(Element), IN_VECTOR = DEPTH / 2;

// The 16 bytes of a line from this many on.
const unsigned* vector_of(const Matrix& m, int line, int along) {
  int across = along >> __builtin_ctz(m.line_bytes), within = along & (m.line_bytes - 1);
  int at = m.start + line / 8 * m.group_stride + line % 8 * m.line_bytes + across * m.across_stride;
  return shared<Words<16>>(swizzled(at + within, m.line_bytes))->word;
}

// Row or column `outer` of a product's operand, and the next COUNT - 1 of its vector.
template <bool OVER_LINES, int COUNT>
void read(const Matrix& m, int outer, float (*values)[DEPTH]) {
  for (int i = 0; i < (OVER_LINES ? DEPTH : 2 * COUNT); ++i) {
    const unsigned* words = OVER_LINES ? vector_of(m, i, outer / IN_VECTOR * 16)
                                       : vector_of(m, outer + i / 2, i % 2 * 16);
#pragma GCC unroll 8
    for (int j = 0; j < (OVER_LINES ? COUNT : IN_VECTOR); ++j) {
      float value = Element::get(words, OVER_LINES ? outer % IN_VECTOR + j : j);
      (OVER_LINES ? values[j][i] : values[i / 2][i % 2 * IN_VECTOR + j]) = value;
    }
  }
}

}  // namespace product

template <bool OVER_LINES, int COLUMNS>
void multiply(float* sums, Matrix rows, Matrix columns) {
  using namespace product;
  int warp = threadIdx.x % 128 / 32, lane = threadIdx.x % 32;
  float left[2][DEPTH], right[2][DEPTH];
  for (int half : {0, 1}) read<OVER_LINES, 1>(rows, 16 * warp + lane / 4 + 8 * half, left + half);
  for (int eight = 0; eight < COLUMNS / 8; ++eight, sums += 4) {
    read<OVER_LINES, 2>(columns, 8 * eight + lane % 4 * 2, right);
    float four[4] = {sums[0], sums[1], sums[2], sums[3]};
    for (int k = 0; k < DEPTH; ++k) {
      four[0] += left[0][k] * right[0][k], four[1] += left[0][k] * right[1][k];
      four[2] += left[1][k] * right[0][k], four[3] += left[1][k] * right[1][k];
    }
    std::memcpy(sums, four, sizeof four);
  }
}

void multiply_in_warp(float* sums, const unsigned (&rows)[4], const unsigned (&column)[2]) {
  static float all_rows[1024][4], all_columns[1024][2];
  std::memcpy(all_rows[threadIdx.x], rows, sizeof rows);
  std::memcpy(all_columns[threadIdx.x], column, sizeof column);
  __syncwarp();
  int first = threadIdx.x / 32 * 32, lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    for (int depth = 0; depth < 8; ++depth) {
      sums[i] += all_rows[first + lane / 4 * 4 + depth % 4][depth / 4 * 2 + i / 2] *
                 all_columns[first + (lane % 4 * 2 + i % 2) * 4 + depth % 4][depth / 4];
    }
  }
  __syncwarp();
}

float round_to_tf32(float value) { return value; }
void publish_shared() {}
void commit_stores() {}
void begin_products() {}
void finish_products() {}
void pin(const float*) {}
template <int>
void wait_for_stores() {}
template <int, int>
void resize_registers() {}

}  // namespace
