// Our kernels for depthwise and thin convolutions, as engines.
#include "engines/sided.h"
#include "engines/stencil/config.h"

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
        width_(partial_width(config.problem)) {
    int64_t resident = device.multiprocessors * kernel_.blocks_per_multiprocessor(config.threads());
    int64_t most = resident * (width_ ? 1 : kWaves) / config.variants();
    if (width_) most = std::min<int64_t>(most, config.problem.workspace / (width_ * sizeof(float)));
    // No more blocks than it takes to keep the longest of them that short.
    int64_t needed = ceil_div(config.tiles(), config.slots);
    blocks_ = ceil_div(needed, ceil_div(needed, std::max<int64_t>(most, 1)));
  }

  void run(CUstream stream, const Buffers& b) const override {
    const Problem& p = config_.problem;
    kernel_.launch(stream, blocks_ * config_.variants(), config_.threads(),
                   SidedTensors(p, config_.transposed, b), b[kWorkspace]);
    sums_.finish(stream, b[kWorkspace], blocks_, width_, p, b);
  }

  int64_t workspace() const override { return blocks_ * width_ * sizeof(float); }

 private:
  StencilConfig config_;
  Module module_;
  Kernel kernel_;
  PartialSums sums_;
  int64_t width_, blocks_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  std::vector<Candidate> list;
  for (const StencilConfig& config : stencil_configs(problem)) {
    list.push_back({config.name(),
                    Tier::kTimed,
                    [&device, config] { return std::make_unique<StencilEngine>(device, config); },
                    {config.source()}});
  }
  return list;
}

}  // namespace

const Family kStencilFamily = {"stencil", candidates, nullptr, true};

}  // namespace jcc
