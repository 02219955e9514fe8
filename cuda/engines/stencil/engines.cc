// Our kernels for depthwise and thin convolutions, as engines.
#include "engines/engine.h"
#include "engines/passes/helpers.h"
#include "engines/stencil/config.h"
#include "steps/source.h"

namespace jcc {
namespace {

// Blocks that only write come in a few waves, which evens out their finishing times.
constexpr int kWaves = 4;

class StencilEngine : public Engine {
 public:
  StencilEngine(Device& device, const StencilConfig& config)
      : config_(config),
        module_(compile(config.source().text(), device.architecture)),
        kernel_(module_.kernel("stencil")),
        sums_(device, config.problem.dtype),
        width_(config.partial_width()),
        weights_(config.problem.operand(kW).elements()) {
    int64_t resident = device.multiprocessors * kernel_.blocks_per_multiprocessor(config.threads());
    int64_t most = resident * (config.gathers() ? 1 : kWaves) / config.variants();
    if (width_) most = std::min<int64_t>(most, config.problem.workspace / (width_ * sizeof(float)));
    // No more blocks than it takes to keep the longest of them that short.
    int64_t needed = ceil_div(config.tiles(), config.slots);
    blocks_ = ceil_div(needed, ceil_div(needed, std::max<int64_t>(most, 1)));
  }

  void run(CUstream stream, const Buffers& b) const override {
    const Problem& p = config_.problem;
    bool backward = p.op == Op::kBackward;
    Role source = config_.transposed ? kY : kX, other = config_.transposed ? kX : kY;
    // As Tensors in stencil.cu.
    struct {
      CUdeviceptr source, saved, partner, weights, target, kept;
      Addresses operands;
    } tensors{b[source],
              b[kSaved],
              b[other],
              b[kW],
              b[backward ? kDx : other],
              b[kSaved],
              addresses_from(kOperand, b)};
    kernel_.launch(stream, blocks_ * config_.variants(), config_.threads(), tensors, b[kWorkspace]);
    if (!width_) return;
    Role dw = backward ? kDw : kW, dbias = gradient_of(0);
    sums_.run_split(stream, b[kWorkspace], blocks_, width_, weights_, {dw, p.type(dw)},
                    {dbias, p.type(dbias)}, b);
  }

  int64_t workspace() const override { return blocks_ * width_ * sizeof(float); }

 private:
  StencilConfig config_;
  Module module_;
  Kernel kernel_;
  PartialSums sums_;
  int64_t width_, weights_, blocks_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  std::vector<Candidate> list;
  for (const StencilConfig& config : stencil_configs(problem)) {
    list.push_back({config.name(), Tier::kTimed,
                    [&device, config] { return std::make_unique<StencilEngine>(device, config); }});
  }
  return list;
}

}  // namespace

const Family kStencilFamily = {"stencil", candidates, nullptr};

}  // namespace jcc
