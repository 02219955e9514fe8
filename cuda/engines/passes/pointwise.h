// The passes around a convolution: pointwise.cu.
#pragma once

#include "engines/engine.h"
#include "runtime/kernel.h"

namespace jcc {

// How threads cover a (rows, features) matrix in vectors. Where the vector does not divide
// `features`, several rows are taken as one.
struct RowLayout {
  RowLayout(const Problem& problem, int64_t elements, int64_t features, bool several_matrices);

  int64_t elements, features;
  int vector;
  int64_t period;  // Elements in a row so widened.
  int lanes;       // Threads of a block side by side in a row.
  int64_t column_blocks, row_blocks;
};

// Adds the bias and applies the activation, in place, to what a bare convolution wrote.
class Epilogue {
 public:
  Epilogue(Device& device, const Problem& problem);
  void run(CUstream stream, const Buffers& buffers) const;

 private:
  Role result_;
  RowLayout layout_;
  Kernel kernel_;
};

// Sums rows of partial sums in a fixed order.
class PartialSums {
 public:
  PartialSums(Device& device, Dtype dtype);
  // Each of `matrices` is (rows, width). Columns before `split` go to `head`, the rest to `tail`.
  void run(CUstream stream, CUdeviceptr partials, int64_t matrices, int64_t rows, int64_t width,
           int64_t split, CUdeviceptr head, CUdeviceptr tail) const;

 private:
  Kernel kernel_;
};

class Transpose {
 public:
  Transpose(Device& device, Dtype dtype);
  void run(CUstream stream, CUdeviceptr from, CUdeviceptr to, int64_t matrices, int64_t rows,
           int64_t columns) const;
  // Of one matrix whose entries are lines of a multiple of 16 bytes.
  void run_on_lines(CUstream stream, CUdeviceptr from, CUdeviceptr to, int64_t rows,
                    int64_t columns, int64_t line_bytes) const;

 private:
  Kernel kernel_, on_lines_;
};

// The engine of Op::kBiasGrad: the activation's derivative and the bias gradient in one pass.
std::unique_ptr<Engine> make_bias_grad(Device& device, const Problem& problem);

KernelSource pointwise_source(Dtype dtype, const std::string& activation, int vector);

}  // namespace jcc
