// Sums of a result and of its squares over pixels, taken as it is written.
#pragma once

#include "hopper_unit.cuh"

// The eight lanes that hold one vector of channels share out its 2 * VECTOR sums.
class Moments {
  static constexpr int EACH = VECTOR / 4;
  float totals_[Unit::VECTORS][EACH] = {};

 public:
  static constexpr int BYTES = 4 * 2 * WRITE_COLUMNS * sizeof(float);  // For each writer.

  // The unit holds its values as they were written.
  void add(const Unit& unit) {
#pragma unroll
    for (int vector = 0; vector < Unit::VECTORS; ++vector) {
      float values[2 * VECTOR];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        float upper = unit.sum(0, vector, i), lower = unit.sum(1, vector, i);
        values[i] = upper + lower, values[VECTOR + i] = upper * upper + lower * lower;
      }
      // Each round a lane keeps half of its sums, and gives its partner the other half.
#pragma unroll
      for (int round = 0; round < 3; ++round) {
        int apart = 16 >> round, count = VECTOR >> round;
        bool second = threadIdx.x & apart;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          if (i >= count) continue;
          float low = values[i], high = values[i + count];
          values[i] = (second ? high : low) + __shfl_xor_sync(~0u, second ? low : high, apart);
        }
      }
#pragma unroll
      for (int i = 0; i < EACH; ++i) totals_[vector][i] += values[i];
    }
  }

  // Adds up the warps of COUNT writers through shared memory at `at`, into one of `rows` rows of
  // each moment's partial sums. Writer i has had the columns of pass i % PASSES.
  template <int COUNT, typename Sync>
  void write(float* partials, int64 row, int64 rows, const Share& share, int writer, int at,
             Sync sync_writers) const {
    auto place = [at](int warp, int moment, int column) {
      return shared<float>(at + ((warp * 2 + moment) * WRITE_COLUMNS + column) * sizeof(float));
    };
    int thread = writer * 128 + threadIdx.x % 128, lane = thread % 32;
    sync_writers();
#pragma unroll
    for (int i = 0; i < Unit::VECTORS * EACH; ++i) {
      int column = (i / EACH * 4 + lane % 4) * VECTOR + lane / 4 % 4 * EACH + i % EACH;
      *place(thread / 32, lane / 16, column) = totals_[i / EACH][i % EACH];
    }
    sync_writers();
    for (unsigned i = thread; i < 2 * TARGET_BLOCK; i += 128 * COUNT) {
      int moment = i / TARGET_BLOCK, column = i % TARGET_BLOCK;
      float total = 0;
#pragma unroll
      for (int j = 0; j < 4 * COUNT / PASSES; ++j) {
        int warp = (j / 4 * PASSES + column / WRITE_COLUMNS) * 4 + j % 4;
        total += *place(warp, moment, column % WRITE_COLUMNS);
      }
      if (share.target + column < TARGET_CHANNELS)
        partials[(moment * rows + row) * TARGET_CHANNELS + share.target + column] = total;
    }
  }
};
