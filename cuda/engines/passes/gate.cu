// A gate as a pass of its own. Constants: THREADS.
#include "steps.cuh"

// A row of `from` has two halves of `width` elements. Each thread makes one vector.
extern "C" __global__ __launch_bounds__(THREADS) void gate_pass(const Element* from, Element* to,
                                                                int64 elements, int64 width) {
  constexpr int VECTOR = 16 / sizeof(Element);
  unsigned at = (blockIdx.x * THREADS + threadIdx.x) * VECTOR;
  if (at >= elements) return;
  from += 2 * at - at % unsigned(width);
  Real first[VECTOR], second[VECTOR];
  load<VECTOR>(from, true, first);
  load<VECTOR>(from + width, true, second);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) first[i] = gate(Gate{}, first[i], second[i]);
  store<VECTOR>(to + at, first);
}
