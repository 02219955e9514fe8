// Takes the place of kernels/intrinsics.cuh and of CUDA itself, so that a kernel runs on the CPU
// with a thread for each of its own. Every load is checked for bounds and alignment.
#pragma once

#include <algorithm>
#include <atomic>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __shared__ static
#define __launch_bounds__(...)

using std::exp, std::min, std::tanh;

namespace {

struct Index {
  unsigned x;
};
thread_local Index threadIdx, blockIdx, gridDim;

std::barrier<>* block_barrier;
std::deque<std::barrier<>> lane_barriers;
std::vector<std::pair<const char*, const char*>> readable;
std::atomic<int> bad_loads;

void __syncthreads() { block_barrier->arrive_and_wait(); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  static T exchange[1024];
  auto& barrier = lane_barriers[threadIdx.x / LANES];
  exchange[threadIdx.x] = value;
  barrier.arrive_and_wait();
  value = exchange[threadIdx.x ^ distance];
  barrier.arrive_and_wait();
  return value;
}

float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
double __hiloint2double(int, int) { return 0; }
int __double2hiint(double) { return 0; }
int __double2loint(double) { return 0; }
float float_from_half(unsigned short) { return 0; }
unsigned pack_float16(float, float) { return 0; }
float fast_exp(float value) { return std::exp(value); }
float fast_reciprocal(float value) { return 1 / value; }

unsigned pack_bfloat16(float low, float high) {
  auto round = [](unsigned bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
  return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
}

template <typename T>
T* opaque(T* pointer) {
  return pointer;
}

template <int BYTES>
void load_or_zero(const void* from, bool wanted, unsigned* words) {
  std::fill_n(words, (BYTES + 3) / 4, 0);
  if (!wanted) return;
  auto* at = static_cast<const char*>(from);
  auto holds = [&](auto range) { return range.first <= at && at + BYTES <= range.second; };
  if (reinterpret_cast<size_t>(at) % BYTES ||
      std::none_of(readable.begin(), readable.end(), holds)) {
    ++bad_loads;
  } else {
    std::memcpy(words, at, BYTES);
  }
}

// Returns the number of bad loads.
template <typename Body>
int run_grid(int blocks, int threads, Body body) {
  std::barrier<> barrier(threads);
  block_barrier = &barrier;
  for (int i = 0; i < threads; i += LANES) lane_barriers.emplace_back(LANES);
  std::vector<std::jthread> pool;
  for (int thread = 0; thread < threads; ++thread) {
    pool.emplace_back([&, thread] {
      threadIdx.x = thread;
      gridDim.x = blocks;
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        body();
        __syncthreads();
      }
    });
  }
  pool.clear();
  return bad_loads;
}

}  // namespace
