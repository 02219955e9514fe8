// Steps as passes of their own: pointwise.cu.
#pragma once

#include "engines/engine.h"
#include "runtime/kernel.h"

namespace jcc {

// How threads cover the epilogue's values, as (rows, features) matrices in vectors. Where the
// vector does not divide `features`, several rows are taken as one.
struct RowLayout {
  static constexpr int kThreads = 256;

  explicit RowLayout(const Problem& problem);
  int64_t blocks() const { return matrices * grid.row_blocks * grid.column_blocks; }

  struct Grid {
    int64_t elements;  // Of a matrix.
    int64_t period;    // Elements in a row, once widened.
    int features;
    int lanes;  // Threads of a block side by side in a row.
    int column_blocks, row_blocks;
  } grid;
  int64_t matrices;
  int vector;
};

KernelSource pass_source(const Problem& problem);

// Applies the epilogue of an fprop or a dgrad to the values at `from`, which may be its result.
class StepPass {
 public:
  StepPass(Device& device, const Problem& problem);
  void run(CUstream stream, CUdeviceptr from, const Buffers& buffers) const;

 private:
  Role result_;
  RowLayout layout_;
  Kernel kernel_;
};

// The engine of Op::kBiasGrad: the steps' derivatives and their operands' gradients in one pass.
std::unique_ptr<Engine> make_pullback(Device& device, const Problem& problem);

}  // namespace jcc
