#include "engines/passes/norm.h"

#include <algorithm>

#include "engines/passes/helpers.h"
#include "steps/source.h"

namespace jcc {
namespace {

constexpr int kWarp = 32;
constexpr int kRunLanes = 4;      // Neighbours move 64 bytes together, if a row has that many.
constexpr int kOwnElements = 24;  // The backward pass keeps about seven registers for each.

int64_t vectors(const Problem& p) { return p.features * p.item_size() / 16; }

int64_t row_lanes(const Problem& p) {
  int64_t lanes = 1;
  auto too_few = [&] {
    return ceil_div(vectors(p), lanes) * 16 / p.item_size() > kOwnElements ||
           (lanes < kRunLanes && 2 * lanes <= vectors(p));
  };
  while (lanes < kWarp && too_few()) lanes *= 2;
  return lanes;
}

class NormEngine : public Engine {
 public:
  NormEngine(Device& device, const Problem& p)
      : problem_(p),
        kernel_(Module::shared(device, norm_source(p)).kernel("norm_pass")),
        sums_(device, p.dtype),
        summed_(p.output_ports.begin() + 1, p.output_ports.end()) {
    std::sort(summed_.begin(), summed_.end(), [](Port a, Port b) { return a.role < b.role; });
    int64_t resident = device.multiprocessors * kernel_.blocks_per_multiprocessor(kNormThreads);
    int64_t room = summed_.empty() ? resident : p.workspace / workspace();
    if (room < 1) throw std::invalid_argument("the workspace cannot hold one row of partial sums");
    int64_t groups = ceil_div(p.axes[2].y, kNormThreads / row_lanes(p));
    row_blocks_ = std::min({groups, std::max<int64_t>(1, resident / p.batch), room});
  }

  void run(CUstream stream, const Buffers& b) const override {
    const Problem& p = problem_;
    struct {
      CUdeviceptr x, y, dx, partials;
      Addresses operands;
      int64_t rows, row_blocks;
      double epsilon;
    } tensors{b[kX],       b[kY],       b[kDx],   b[kWorkspace], addresses_from(kOperand, b),
              p.axes[2].y, row_blocks_, p.epsilon};
    kernel_.launch(stream, p.batch * row_blocks_, kNormThreads, tensors);
    sums_.run(stream, b[kWorkspace], p.batch, row_blocks_, p.features, summed_, b);
  }

  int64_t workspace() const override {
    return summed_.size() * problem_.batch * row_blocks_ * problem_.features * sizeof(float);
  }

 private:
  Problem problem_;
  Kernel kernel_;
  PartialSums sums_;
  std::vector<Port> summed_;
  int64_t row_blocks_ = 1;
};

}  // namespace

KernelSource norm_source(const Problem& p) {
  return source_with_steps("norm.cu", p)
      .constants({{"THREADS", kNormThreads},
                  {"CHANNELS", p.features},
                  {"ROW_LANES", row_lanes(p)},
                  {"PIECES", ceil_div(vectors(p), row_lanes(p))},
                  {"CENTRES", p.centres},
                  {"CLAMPS", p.clamps},
                  {"BACKWARD", p.op == Op::kNormBackward}});
}

std::unique_ptr<Engine> make_norm(Device& device, const Problem& problem) {
  return std::make_unique<NormEngine>(device, problem);
}

}  // namespace jcc
