// The convolution straight from its definition, summed in float64: direct.cu. It is the
// independent reference that winners are checked against, and runs what nothing else can.
#pragma once

#include "engines/engine.h"
#include "runtime/kernel.h"

namespace jcc {

class DirectEngine : public Engine {
 public:
  static constexpr int64_t kMaxSamples = 1 << 17;

  // If `sampled`, it writes only the outputs that sampling.cuh picks.
  DirectEngine(Device& device, const Problem& problem, bool sampled = false);

  void run(CUstream stream, const Buffers& buffers) const override;
  int64_t workspace() const override { return 0; }

  // Products summed for each output.
  static int64_t terms(const Problem& problem);
  // Of each result at most, so that they take about a millisecond.
  static int64_t samples(const Problem& problem);

  // As in direct.cu.
  struct Shape {
    explicit Shape(const Problem& problem);
    int op, taps_major, prologue_of_y, batch, channels, features, groups, copies, sample_pixels;
    int x[3], y[3], window[3], stride[3], dilation[3], pad_low[3];
  };
  static KernelSource source(const Problem& problem);

 private:
  Shape shape_;
  std::vector<Operand> results_;
  int64_t terms_, most_;
  Kernel kernel_;
};

}  // namespace jcc
