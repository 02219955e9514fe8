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
      .constant("MAX_TOTALS", kMaxSteps)
      .constant("TILE", kTransposeTile);
}

PartialSums::PartialSums(Device& device, Dtype data)
    : data_(data), kernel_(helper_kernel(device, data, "sum_partials")) {
  kernel_.start_early(device);
}

void PartialSums::run(CUstream stream, CUdeviceptr partials, int64_t matrices, int64_t rows,
                      int64_t width, const std::vector<Port>& ports, const Buffers& buffers) const {
  if (!ports.empty())
    launch(stream, partials, ports.size(), matrices, rows, width, width, ports, buffers);
}

void PartialSums::finish(CUstream stream, CUdeviceptr partials, int64_t rows, int64_t width,
                         const Problem& p, const Buffers& buffers) const {
  Role dw = p.op == Op::kBackward ? kDw : kW, dbias = gradient_of(0);
  if (p.has(kMoments)) {
    run(stream, partials, 2, rows, width / 2, {{kMoments, Dtype::kFloat32}}, buffers);
  } else if (width) {
    launch(stream, partials, 1, 1, rows, width, p.operand(kW).elements(),
           {{dw, p.type(dw)}, {dbias, p.type(dbias)}}, buffers);
  }
}

void PartialSums::launch(CUstream stream, CUdeviceptr partials, int64_t runs, int64_t matrices,
                         int64_t rows, int64_t width, int64_t split, const std::vector<Port>& ports,
                         const Buffers& buffers) const {
  std::array<std::array<uint64_t, 2>, kMaxSteps> destinations{};  // As in helpers.cu.
  for (size_t i = 0; i < ports.size(); ++i)
    destinations[i] = {buffers[ports[i].role], ports[i].dtype != data_};
  // Longer runs of a row read faster, while there are blocks enough to fill the GPU.
  int columns = 8;
  while (columns < kThreads / 2 && runs * matrices * (width / (2 * columns)) >= kSumBlocks)
    columns *= 2;
  kernel_.launch(stream, runs * matrices * ceil_div(width, columns), kThreads, partials, int(rows),
                 int(width), columns, int(matrices), int(split), destinations);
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
