// Takes the place of kernels/intrinsics.cuh and of CUDA itself, so that a kernel runs on the CPU.
// Every load is checked for bounds and alignment. LANES threads take part in a shuffle.
//
// The tests build this hundreds of times, so it keeps clear of the heavy standard headers.
#pragma once

#include "device_math.h"
#include "fibers.h"

// After fibers.h, which must come before the C library's headers.
#include <cstring>
#include <initializer_list>

#define __global__
#define __shared__ static
#define __launch_bounds__(...)

namespace {

struct Index {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

int faults;

// The memory that a kernel may load from.
class Ranges {
  struct Range {
    const char *start, *end;
  } ranges_[64];
  int count_;

 public:
  void clear() { count_ = 0; }
  void emplace_back(const void* start, const void* end) {
    if (count_ == sizeof ranges_ / sizeof(Range)) __builtin_trap();
    ranges_[count_++] = {static_cast<const char*>(start), static_cast<const char*>(end)};
  }
  void operator=(std::initializer_list<Range> ranges) {
    clear();
    for (Range range : ranges) emplace_back(range.start, range.end);
  }
  bool hold(const char* at, int bytes) const {
    for (int i = 0; i < count_; ++i) {
      if (ranges_[i].start <= at && at + bytes <= ranges_[i].end) return true;
    }
    return false;
  }
} readable;

struct Meetings {
  Rendezvous block, teams[2], lanes[1024];
} meetings;

void __syncthreads() { meetings.block.arrive_and_wait(Fibers::active->live); }
void __syncwarp() { meetings.lanes[threadIdx.x / LANES].arrive_and_wait(LANES); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  static T exchange[1024];
  exchange[threadIdx.x] = value;
  __syncwarp();
  value = exchange[threadIdx.x ^ distance];
  __syncwarp();
  return value;
}

template <typename T>
T* opaque(T* pointer) {
  return pointer;
}

void allow_next_kernel() {}
void wait_for_previous_kernel() {}

void prefetch_to_l2(const void* at) { faults += !readable.hold(static_cast<const char*>(at), 1); }

template <int BYTES>
void load_or_zero(const void* from, bool wanted, unsigned* words) {
  std::memset(words, 0, (BYTES + 3) / 4 * 4);
  if (!wanted) return;
  auto* at = static_cast<const char*>(from);
  if (reinterpret_cast<size_t>(at) % BYTES || !readable.hold(at, BYTES)) {
    ++faults;
  } else {
    std::memcpy(words, at, BYTES);
  }
}

// Returns the number of faults: bad accesses, and waits that would hang a GPU.
template <typename Body>
int run_grid(int blocks, int threads, Body body) {
  if (threads < 1 || threads > 1024) return 1;
  faults = 0, meetings = {};
  gridDim.x = blocks, blockDim.x = threads;
  auto thread = [](void* body) {
    (*static_cast<Body*>(body))();
    // __syncthreads does not wait for a thread that has returned.
    meetings.block.release_if_complete(Fibers::active->live - 1);
  };
  Fibers fibers(threads, thread, &body);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    // A race that one order of the threads hides, the other shows.
    if (!fibers.run(blockIdx.x % 2, [](int i) { threadIdx.x = i; })) return faults + 1;
  }
  return faults;
}

}  // namespace
