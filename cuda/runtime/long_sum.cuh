// The sum of what a block's threads have left in shared memory.
#pragma once

// In short runs: one running total of hundreds of terms rounds away the mean of data far from zero.
template <typename Value>
Value long_sum(const Value* first, int count, int stride) {
  constexpr int RUN = 16;
  Value total = 0;
#pragma unroll 1
  for (int start = 0; start < count; start += RUN) {
    Value halves[2] = {};
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (start + i < count) halves[i % 2] += first[(start + i) * stride];
    }
    total += halves[0] + halves[1];
  }
  return total;
}
