#include "engines/passes/helpers.h"

namespace jcc {
namespace {

constexpr int kThreads = 256;
constexpr int kSumBlocks = 512;
constexpr int kTransposeTile = 32;

Kernel helper_kernel(Device& device, Dtype dtype, const char* name) {
  return Module::shared(device, helpers_source(dtype)).kernel(name);
}

}  // namespace

KernelSource helpers_source(Dtype dtype) {
  return KernelSource("helpers.cu", dtype)
      .constant("THREADS", kThreads)
      .constant("TILE", kTransposeTile);
}

PartialSums::PartialSums(Device& device, Dtype data)
    : data_(data), kernel_(helper_kernel(device, data, "sum_partials")) {}

void PartialSums::run(CUstream stream, CUdeviceptr partials, int64_t matrices, int64_t rows,
                      int64_t width, int64_t split, Totals head, Totals tail) const {
  // Longer runs of a row read faster, while there are blocks enough to fill the GPU.
  int columns = 8;
  while (columns < kThreads / 2 && matrices * (width / (2 * columns)) >= kSumBlocks) columns *= 2;
  kernel_.launch(stream, matrices * ceil_div(width, columns), kThreads, partials, int(rows),
                 int(width), columns, int(split), head.address, int(head.dtype != data_),
                 tail.address, int(tail.dtype != data_));
}

Transpose::Transpose(Device& device, Dtype dtype)
    : kernel_(helper_kernel(device, dtype, "transpose")),
      on_lines_(helper_kernel(device, dtype, "transpose_lines")) {}

void Transpose::run(CUstream stream, CUdeviceptr from, CUdeviceptr to, int64_t matrices,
                    int64_t rows, int64_t columns) const {
  int64_t tiles = ceil_div(rows, kTransposeTile) * ceil_div(columns, kTransposeTile);
  kernel_.launch(stream, matrices * tiles, kThreads, from, to, rows, columns);
}

void Transpose::run_on_lines(CUstream stream, CUdeviceptr from, CUdeviceptr to, int64_t rows,
                             int64_t columns, int64_t line_bytes) const {
  on_lines_.launch(stream, ceil_div(rows * columns * line_bytes / 16, kThreads), kThreads, from, to,
                   int(rows), int(columns), int(line_bytes / 16));
}

}  // namespace jcc
