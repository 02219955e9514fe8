// Small kernels that finish or prepare another's work: helpers.cu.
#pragma once

#include "engines/engine.h"
#include "runtime/kernel.h"

namespace jcc {

KernelSource helpers_source(Dtype dtype);

// Sums rows of partial sums in a fixed order.
class PartialSums {
 public:
  PartialSums(Device& device, Dtype data);
  // The totals go to the buffers of these ports, which have the data's dtype or that of the sums.
  // Each port has `matrices` of (rows, width) in turn.
  void run(CUstream stream, CUdeviceptr partials, int64_t matrices, int64_t rows, int64_t width,
           const std::vector<Port>& ports, const Buffers& buffers) const;
  // A convolution's rows of this width: dw and then the bias gradient, or both moments, or nothing.
  void finish(CUstream stream, CUdeviceptr partials, int64_t rows, int64_t width,
              const Problem& problem, const Buffers& buffers) const;

 private:
  void launch(CUstream stream, CUdeviceptr partials, int64_t runs, int64_t matrices, int64_t rows,
              int64_t width, int64_t split, const std::vector<Port>& ports,
              const Buffers& buffers) const;

  Dtype data_;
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

}  // namespace jcc
