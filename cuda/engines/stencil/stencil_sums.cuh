// The sums of stencil.cu that cross threads. Their order is fixed, so they are deterministic.
#pragma once

#include "long_sum.cuh"
#include "stencil_shape.cuh"

// Sums N values over the LANES neighbouring threads. While it can, each step halves the values that
// a lane holds, which takes far fewer shuffles than summing all of them in every lane.
// Calls finish(index, total) once for each, in whichever lane it ends up.
template <int N, int DISTANCE = LANES / 2, typename Finish>
void sum_over_lanes(const float* values, int lane, Finish finish, int first = 0,
                    bool owner = true) {
  if constexpr (DISTANCE == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (owner) finish(first + i, values[i]);
    }
  } else {
    bool upper = lane & DISTANCE;
    constexpr int KEPT = N % 2 ? N : N / 2;
    float kept[KEPT];
#pragma unroll
    for (int i = 0; i < KEPT; ++i) {
      float low = values[i], high = values[N - KEPT + i];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, DISTANCE);
    }
    sum_over_lanes<KEPT, DISTANCE / 2>(kept, lane, finish, upper ? first + N - KEPT : first,
                                       owner && !(upper && KEPT == N));
  }
}

// Sums N values over the block's threads that share a lane. Calls finish(lane, index, total).
template <int N, typename Finish>
void sum_over_slots(const float* values, Finish finish) {
  constexpr int AT_ONCE = 16;
  __shared__ float shared[AT_ONCE][THREADS + 1];
#pragma unroll
  for (int first = 0; first < N; first += AT_ONCE) {
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i < N) shared[i][threadIdx.x] = values[first + i];
    }
    __syncthreads();
#pragma unroll 1
    for (int item = threadIdx.x; item < min(AT_ONCE, N - first) * LANES; item += THREADS) {
      float total = long_sum(shared[item / LANES] + item % LANES, SLOTS, LANES);
      finish(item % LANES, first + item / LANES, total);
    }
    __syncthreads();
  }
}
