#include "engines/passes/pointwise.h"

#include <numeric>

namespace jcc {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsInFlight = 4;
constexpr int kSumBlocks = 512;
constexpr int kTransposeTile = 32;

Kernel row_kernel(Device& device, const Problem& problem, int vector, const char* name) {
  return Module::shared(device, pointwise_source(problem.dtype, problem.activation, vector))
      .kernel(name);
}

Kernel helper_kernel(Device& device, Dtype dtype, const char* name) {
  KernelSource source = KernelSource("helpers.cu", dtype)
                            .constant("THREADS", kThreads)
                            .constant("TILE", kTransposeTile);
  return Module::shared(device, source).kernel(name);
}

class BiasGrad : public Engine {
 public:
  BiasGrad(Device& device, const Problem& problem)
      : matrices_(problem.batch),
        sum_bytes_(problem.bias_grad ? std::max<int64_t>(4, problem.item_size()) : 0),
        layout_(problem, problem.axes[2].y * problem.features, problem.features, matrices_ > 1),
        kernel_(row_kernel(device, problem, layout_.vector, "activation_backward")),
        sums_(device, problem.dtype) {
    if (!sum_bytes_) return;
    // One wave of blocks, so that there are few partial sums.
    int64_t resident = device.multiprocessors * kernel_.blocks_per_multiprocessor(kThreads);
    int64_t wanted = std::max<int64_t>(1, resident / (matrices_ * layout_.column_blocks));
    int64_t room = problem.workspace / (matrices_ * layout_.period * sum_bytes_);
    if (room < 1) throw std::invalid_argument("the workspace cannot hold one row of partial sums");
    layout_.row_blocks = std::min({layout_.row_blocks, wanted, room});
  }

  void run(CUstream stream, const Buffers& b) const override {
    const RowLayout& l = layout_;
    kernel_.launch(stream, matrices_ * l.row_blocks * l.column_blocks, kThreads, b[kY], b[kSaved],
                   b[kZ], sum_bytes_ ? b[kWorkspace] : 0, l.elements, l.period, l.lanes,
                   int(l.column_blocks), int(l.row_blocks));
    if (!sum_bytes_) return;
    sums_.run(stream, b[kWorkspace], matrices_, l.row_blocks * (l.period / l.features), l.features,
              l.features, b[kDbias], 0);
  }

  int64_t workspace() const override {
    return matrices_ * layout_.row_blocks * layout_.period * sum_bytes_;
  }

 private:
  int64_t matrices_, sum_bytes_;
  RowLayout layout_;
  Kernel kernel_;
  PartialSums sums_;
};

}  // namespace

KernelSource pointwise_source(Dtype dtype, const std::string& activation, int vector) {
  return KernelSource("pointwise.cu", dtype, activation)
      .constant("THREADS", kThreads)
      .constant("ROWS_IN_FLIGHT", kRowsInFlight)
      .constant("VECTOR", vector);
}

RowLayout::RowLayout(const Problem& problem, int64_t elements, int64_t features,
                     bool several_matrices)
    : elements(elements), features(features), vector(problem.alignment / problem.item_size()) {
  if (several_matrices) vector = std::gcd<int64_t>(vector, elements);
  period = std::lcm<int64_t>(features, vector);
  int64_t columns = period / vector;
  column_blocks = columns <= 128 ? 1 : ceil_div(columns, 64);
  lanes = ceil_div(columns, column_blocks);
  row_blocks = ceil_div(ceil_div(elements, period), kThreads / lanes * kRowsInFlight);
}

Epilogue::Epilogue(Device& device, const Problem& problem)
    : result_(problem.result()),
      layout_(problem, problem.operand(result_).elements(), problem.operand(kBias).elements(),
              false),
      kernel_(row_kernel(device, problem, layout_.vector, "epilogue")) {}

void Epilogue::run(CUstream stream, const Buffers& b) const {
  const RowLayout& l = layout_;
  kernel_.launch(stream, l.row_blocks * l.column_blocks, kThreads, b[result_], b[kBias], b[kZ],
                 int(l.features), l.elements, l.period, l.lanes, int(l.column_blocks),
                 int(l.row_blocks));
}

PartialSums::PartialSums(Device& device, Dtype dtype)
    : kernel_(helper_kernel(device, dtype, "sum_partials")) {}

void PartialSums::run(CUstream stream, CUdeviceptr partials, int64_t matrices, int64_t rows,
                      int64_t width, int64_t split, CUdeviceptr head, CUdeviceptr tail) const {
  // Longer runs of a row read faster, while there are blocks enough to fill the GPU.
  int columns = 8;
  while (columns < kThreads / 2 && matrices * (width / (2 * columns)) >= kSumBlocks) columns *= 2;
  kernel_.launch(stream, matrices * ceil_div(width, columns), kThreads, partials, int(rows),
                 int(width), columns, int(split), head, tail);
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

std::unique_ptr<Engine> make_bias_grad(Device& device, const Problem& problem) {
  return std::make_unique<BiasGrad>(device, problem);
}

}  // namespace jcc
