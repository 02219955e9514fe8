#include "separate_backward.h"

#include "plans.h"

namespace jcc {
namespace {

// The pre-activation's gradient takes the front of the workspace.
int64_t dz_bytes(const Problem& p) { return p.has_activation() ? aligned(p.bytes(kY)) : 0; }

class SeparateBackward : public Engine {
 public:
  SeparateBackward(Device& device, const Problem& backward)
      : dz_bytes_(dz_bytes(backward)), recompute_(backward.recompute) {
    std::vector<Problem> parts = backward_parts(backward);
    for (const Problem& part : parts) start_planning(device, part.json());
    for (const Problem& part : parts) parts_.push_back(&plan_for(device, part.json()));
  }

  void run(CUstream stream, const Buffers& all) const override {
    CUdeviceptr dz = dz_bytes_ ? all[kWorkspace] : all[kY];
    for (const Plan* part : parts_) {
      Buffers b{};
      b[kWorkspace] = all[kWorkspace] + dz_bytes_;
      switch (part->problem.op) {
        case Op::kFprop:
          b[kX] = all[kX], b[kW] = all[kW], b[kBias] = all[kBias], b[kY] = dz;
          break;
        case Op::kBiasGrad:
          b[kY] = all[kY], b[kSaved] = recompute_ ? dz : all[kSaved];
          b[kZ] = dz_bytes_ ? dz : 0, b[kDbias] = all[kDbias];
          break;
        case Op::kDgrad:
          b[kY] = dz, b[kW] = all[kW], b[kX] = all[kDx];
          break;
        default:
          b[kX] = all[kX], b[kY] = dz, b[kW] = all[kDw];
      }
      part->engine->run(stream, b);
    }
  }

  int64_t workspace() const override {
    int64_t most = 0;
    for (const Plan* part : parts_) most = std::max(most, part->engine->workspace());
    return dz_bytes_ + most;
  }

 private:
  int64_t dz_bytes_;
  bool recompute_;
  std::vector<const Plan*> parts_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (problem.op != Op::kBackward) return {};
  return {{"separate", Tier::kTimed,
           [&device, problem] { return make_separate_backward(device, problem); }}};
}

}  // namespace

std::vector<Problem> backward_parts(const Problem& backward) {
  Problem whole = backward;
  whole.engine.clear();
  whole.workspace -= dz_bytes(backward);
  std::vector<Problem> parts;
  if (whole.recompute) {
    parts.push_back(whole.linear(Op::kFprop));
    parts.back().bias = whole.bias;
  }
  if (whole.has_activation() || whole.bias_grad) {
    Problem& pass = parts.emplace_back();
    pass.op = Op::kBiasGrad;
    pass.dtype = whole.dtype;
    pass.features = whole.features;
    pass.axes[2].y = whole.operand(kY).elements() / whole.features;
    pass.activation = whole.activation;
    pass.bias_grad = whole.bias_grad;
    pass.alignment = whole.alignment;
    pass.workspace = whole.workspace;
  }
  parts.push_back(whole.linear(Op::kDgrad));
  parts.push_back(whole.linear(Op::kWgrad));
  return parts;
}

std::unique_ptr<Engine> make_separate_backward(Device& device, const Problem& backward) {
  return std::make_unique<SeparateBackward>(device, backward);
}

const Family kSeparateFamily = {"separate", candidates, nullptr};

}  // namespace jcc
