// Our tensor-core kernels for Hopper, as engines.
#include "engines/composed/separate_backward.h"
#include "engines/hopper/config.h"
#include "engines/hopper/tensors.h"
#include "engines/passes/helpers.h"
#include "engines/plan.h"
#include "steps/source.h"

namespace jcc {
namespace {

// A backward kernel that leaves dx to a dgrad.
std::vector<Problem> parts_of(const Problem& problem, const HopperConfig& config) {
  if (problem.op != Op::kBackward || config.writes || !problem.writes()) return {};
  return {input_gradient_part(problem)};
}

class HopperEngine : public Engine {
 public:
  HopperEngine(Device& device, const Problem& problem, const HopperConfig& config)
      : config_(config),
        module_(compile(config.source().text(), device.architecture)),
        kernel_(module_.kernel("hopper")),
        sums_(device, problem.dtype),
        workers_(config.workers(device.multiprocessors)),
        width_(config.partial_width()),
        dz_bytes_(config.dz_bytes()) {
    kernel_.use_shared_memory(config.shared_bytes());
    HopperConfig::Registers wanted = *config.registers(config.shares());
    if (std::max(wanted.writer, wanted.gatherer) > wanted.at_launch)
      require_registers(kernel_, wanted.at_launch);
    if (problem.op != Op::kBackward) return;
    for (const Step& step : problem.input_gradient().epilogue)
      operands_back_.push_back(operand_back(step));
    for (const Problem& part : parts_of(problem, config))
      input_gradient_ = &plan_for(device, part.json());
  }

  void run(CUstream stream, const Buffers& b) const override {
    const HopperConfig& c = config_;
    const Problem& p = c.problem;
    // In a backward call kY is dy, whichever side of the convolution that is.
    Role source = c.dy_is_source() ? kY : kX, other = c.dy_is_source() ? kX : kY;
    Role dw = p.op == Op::kBackward ? kDw : kW;
    CUdeviceptr partials = b[kWorkspace] + dz_bytes_;
    auto map = [&](bool of_source, Role role) {
      bool feeder_rounds = role == kY ? c.rewrites() || p.sums_bias() : role != kX;
      return tensor_map(c.view(of_source), p, b[role], feeder_rounds);
    };
    HopperTensors tensors{map(true, source)};
    if (c.gathers()) tensors.partner = map(false, other);
    if (c.rewrites()) tensors.saved = map(c.dy_is_source(), kSaved);
    if (dz_bytes_) tensors.dz = map(false, kWorkspace);
    tensors.weights = b[kW];
    tensors.operands = addresses_from(kOperand, b);
    for (size_t i = 0; i < operands_back_.size(); ++i) tensors.operands[i] = b[operands_back_[i]];
    tensors.write_to(p, p.op == Op::kBackward ? kDx : other, b);
    tensors.sums = width_ ? partials : b[dw];
    kernel_.launch(stream, workers_ * c.variants(), c.threads(), tensors);
    sums_.finish(stream, partials, workers_, width_, p, b);
    if (input_gradient_) run_input_gradient(*input_gradient_, stream, b, dz_bytes_);
  }

  int64_t workspace() const override {
    int64_t partials = workers_ * width_ * sizeof(float);
    return dz_bytes_ +
           std::max(partials, input_gradient_ ? input_gradient_->engine->workspace() : 0);
  }

  std::vector<const Plan*> delegates() const override {
    if (!input_gradient_) return {};
    return {input_gradient_};
  }

 private:
  HopperConfig config_;
  Module module_;
  Kernel kernel_;
  PartialSums sums_;
  int64_t workers_, width_, dz_bytes_;
  std::vector<Role> operands_back_;
  const Plan* input_gradient_ = nullptr;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (device.architecture != 90) return {};  // No other runs the code of sm_90a.
  std::vector<Candidate> list;
  for (const HopperConfig& config :
       hopper_configs(problem, {device.multiprocessors, device.shared_bytes})) {
    list.push_back({config.name(),
                    Tier::kTimed,
                    [&device, problem, config] {
                      return std::make_unique<HopperEngine>(device, problem, config);
                    },
                    {config.source()},
                    parts_of(problem, config)});
  }
  return list;
}

}  // namespace

const Family kHopperFamily = {"hopper", candidates, nullptr, true, true};

}  // namespace jcc
