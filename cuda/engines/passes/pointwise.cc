#include "engines/passes/pointwise.h"

#include <algorithm>
#include <numeric>

#include "engines/passes/helpers.h"
#include "steps/source.h"

namespace jcc {
namespace {

constexpr int kRowsInFlight = 4;
// A row of up to this many vectors goes to one block. Longer ones are shared in runs half as long.
constexpr int64_t kMaxLanes = 128;

Kernel pass_kernel(Device& device, const Problem& problem) {
  return Module::shared(device, pass_source(problem)).kernel("pass");
}

class Pullback : public Engine {
 public:
  Pullback(Device& device, const Problem& problem)
      : layout_(problem),
        kernel_(pass_kernel(device, problem)),
        sums_(device, problem.dtype),
        sum_bytes_(std::max<int64_t>(4, problem.item_size())) {
    for (size_t i = 0; i < problem.epilogue.size(); ++i) {
      Role role = gradient_of(i);
      if (problem.has(role) && problem.epilogue[i].extent != Extent::kFull)
        summed_.push_back({role, problem.type(role)});
    }
    if (summed_.empty()) return;
    // One wave of blocks, so that there are few partial sums.
    RowLayout::Grid& grid = layout_.grid;
    int64_t resident =
        device.multiprocessors * kernel_.blocks_per_multiprocessor(RowLayout::kThreads);
    int64_t wanted = std::max<int64_t>(1, resident / (layout_.matrices * grid.column_blocks));
    int64_t room = problem.workspace / (workspace() / grid.row_blocks);
    if (room < 1) throw std::invalid_argument("the workspace cannot hold one row of partial sums");
    grid.row_blocks = std::min<int64_t>({grid.row_blocks, wanted, room});
  }

  void run(CUstream stream, const Buffers& b) const override {
    struct {
      CUdeviceptr dy, saved, dz, partials;
      Addresses operands, gradients;
    } tensors{b[kY],
              b[kSaved],
              b[kDz],
              b[kWorkspace],
              addresses_from(kOperand, b),
              addresses_from(kGradient, b)};
    const RowLayout::Grid& grid = layout_.grid;
    kernel_.launch(stream, layout_.blocks(), RowLayout::kThreads, grid, tensors);
    int64_t rows = grid.row_blocks * (grid.period / grid.features);
    sums_.run(stream, b[kWorkspace], layout_.matrices, rows, grid.features, summed_, b);
  }

  int64_t workspace() const override { return summed_.size() * partial_bytes(); }

 private:
  int64_t partial_bytes() const {
    return layout_.matrices * layout_.grid.row_blocks * layout_.grid.period * sum_bytes_;
  }

  RowLayout layout_;
  Kernel kernel_;
  PartialSums sums_;
  int64_t sum_bytes_;
  std::vector<Port> summed_;
};

}  // namespace

RowLayout::RowLayout(const Problem& p) : vector(p.alignment / p.item_size()) {
  auto by_sample = [](const Step& step) { return step.extent == Extent::kSample; };
  matrices = std::any_of(p.epilogue.begin(), p.epilogue.end(), by_sample) ? p.operand_rows() : 1;
  grid.elements = p.values().elements() / matrices;
  grid.features = p.values().shape.back();
  if (matrices > 1) vector = std::gcd<int64_t>(vector, grid.elements);
  grid.period = std::lcm<int64_t>(grid.features, vector);
  int64_t columns = grid.period / vector;
  grid.column_blocks = columns <= kMaxLanes ? 1 : ceil_div(columns, kMaxLanes / 2);
  grid.lanes = ceil_div(columns, grid.column_blocks);
  grid.row_blocks =
      ceil_div(ceil_div(grid.elements, grid.period), kThreads / grid.lanes * kRowsInFlight);
}

KernelSource pass_source(const Problem& problem) {
  KernelSource text = source_with_steps("pointwise.cu", problem);
  if (problem.op == Op::kBiasGrad) text.define("BACKWARD");
  return text.define("SAVED_TYPE", name(problem.type(kSaved)))
      .constant("THREADS", RowLayout::kThreads)
      .constant("ROWS_IN_FLIGHT", kRowsInFlight)
      .constant("VECTOR", RowLayout(problem).vector)
      .constant("READS_DY", problem.has(kY))
      .constant("WRITES_DZ", problem.has(kDz));
}

StepPass::StepPass(Device& device, const Problem& problem)
    : result_(problem.result()), layout_(problem), kernel_(pass_kernel(device, problem)) {}

void StepPass::run(CUstream stream, CUdeviceptr from, const Buffers& b) const {
  kernel_.launch(stream, layout_.blocks(), RowLayout::kThreads, layout_.grid, from, b[result_],
                 b[kSaved], addresses_from(kOperand, b));
}

std::unique_ptr<Engine> make_pullback(Device& device, const Problem& problem) {
  return std::make_unique<Pullback>(device, problem);
}

}  // namespace jcc
