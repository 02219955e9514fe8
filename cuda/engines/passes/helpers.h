// Small kernels that finish or prepare another's work: helpers.cu.
#pragma once

#include "runtime/kernel.h"

namespace jcc {

KernelSource helpers_source(Dtype dtype);

// Sums rows of partial sums in a fixed order.
class PartialSums {
 public:
  // Totals are in the data's dtype, or in that of the partial sums.
  struct Totals {
    CUdeviceptr address;
    Dtype dtype;
  };

  PartialSums(Device& device, Dtype data);
  // Each of `matrices` is (rows, width). Columns before `split` go to `head`, the rest to `tail`.
  void run(CUstream stream, CUdeviceptr partials, int64_t matrices, int64_t rows, int64_t width,
           int64_t split, Totals head, Totals tail = {}) const;

 private:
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
