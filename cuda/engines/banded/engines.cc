// Our kernel for large depthwise windows, as engines.
#include "engines/banded/config.h"
#include "engines/sided.h"

namespace jcc {
namespace {

constexpr int kOldestArchitecture = 80;

class BandedEngine : public Engine {
 public:
  BandedEngine(Device& device, const BandedConfig& config)
      : config_(config),
        module_(compile(config.source().text(), device.architecture)),
        kernel_(module_.kernel("banded")),
        sums_(device, config.problem.dtype) {
    kernel_.use_shared_memory(config.shared_bytes());
  }

  void run(CUstream stream, const Buffers& b) const override {
    const Problem& p = config_.problem;
    kernel_.launch(stream, config_.workers * config_.variants(), config_.threads,
                   SidedTensors(p, config_.transposed, b), b[kWorkspace]);
    sums_.finish(stream, b[kWorkspace], config_.workers, partial_width(p), p, b);
  }

  int64_t workspace() const override {
    return config_.workers * partial_width(config_.problem) * sizeof(float);
  }

 private:
  BandedConfig config_;
  Module module_;
  Kernel kernel_;
  PartialSums sums_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (device.architecture < kOldestArchitecture) return {};
  std::vector<Candidate> list;
  for (const BandedConfig& config :
       banded_configs(problem, device.multiprocessors, device.shared_bytes)) {
    list.push_back({config.name(),
                    Tier::kTimed,
                    [&device, config] { return std::make_unique<BandedEngine>(device, config); },
                    {config.source()}});
  }
  return list;
}

}  // namespace

const Family kBandedFamily = {"banded", candidates, nullptr};

}  // namespace jcc
