#pragma once

#include "elements.cuh"

// The i-th of `samples` positions among `count`: all of them if there are enough samples, otherwise
// the last one and a scatter that starts at the first. A prime step above `count` never repeats.
int64 sample_position(int64 i, int64 samples, int64 count) {
  if (samples >= count) return i;
  return i == samples - 1 ? count - 1 : i * 2654435761ll % count;
}
