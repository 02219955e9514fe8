#include "engines/composed/separate_backward.h"

#include "tuner/plans.h"

namespace jcc {
namespace {

// The pre-activation's gradient takes the front of the workspace.
int64_t dz_bytes(const Problem& p) { return p.has_activation() ? aligned(p.bytes(kY)) : 0; }

// What a part may use of the whole.
Problem for_parts(Problem backward) {
  backward.engine.clear();
  backward.workspace -= dz_bytes(backward);
  return backward;
}

Problem preactivation_part(const Problem& backward) {
  Problem part = for_parts(backward).linear(Op::kFprop);
  part.bias = backward.bias;
  return part;
}

Problem activation_part(const Problem& backward) {
  Operand dy = backward.operand(kY);
  Problem part;
  part.op = Op::kBiasGrad;
  part.dtype = backward.dtype;
  part.features = dy.shape.back();
  part.axes[2].y = dy.elements() / part.features;
  part.activation = backward.activation;
  part.bias_grad = backward.bias_grad;
  part.alignment = backward.alignment;
  part.workspace = for_parts(backward).workspace;
  return part;
}

class SeparateBackward : public Engine {
 public:
  SeparateBackward(Device& device, const Problem& p)
      : dz_bytes_(dz_bytes(p)), transposed_(p.transposed) {
    std::vector<std::pair<const Plan**, std::string>> parts = {
        {&input_gradient_, input_gradient_part(p).json()},
        {&wgrad_, for_parts(p).linear(Op::kWgrad).json()}};
    if (p.recompute) parts.emplace_back(&preactivation_, preactivation_part(p).json());
    if (p.has_activation() || p.bias_grad)
      parts.emplace_back(&activation_, activation_part(p).json());
    for (const auto& [plan, problem] : parts) start_planning(device, problem);
    for (const auto& [plan, problem] : parts) *plan = &plan_for(device, problem);
  }

  void run(CUstream stream, const Buffers& all) const override {
    CUdeviceptr dz = dz_bytes_ ? all[kWorkspace] : all[kY];
    auto run_part = [&](const Plan* part,
                        std::initializer_list<std::pair<Role, CUdeviceptr>> used) {
      Buffers buffers{};
      buffers[kWorkspace] = all[kWorkspace] + dz_bytes_;
      for (auto [role, address] : used) buffers[role] = address;
      if (part) part->engine->run(stream, buffers);
    };
    run_part(preactivation_, {{kX, all[kX]}, {kW, all[kW]}, {kBias, all[kBias]}, {kY, dz}});
    run_part(activation_, {{kY, all[kY]},
                           {kSaved, preactivation_ ? dz : all[kSaved]},
                           {kZ, dz_bytes_ ? dz : 0},
                           {kDbias, all[kDbias]}});
    run_input_gradient(*input_gradient_, stream, all, dz_bytes_);
    run_part(wgrad_,
             {{transposed_ ? kY : kX, all[kX]}, {transposed_ ? kX : kY, dz}, {kW, all[kDw]}});
  }

  int64_t workspace() const override {
    int64_t most = 0;
    for (const Plan* part : delegates()) most = std::max(most, part->engine->workspace());
    return dz_bytes_ + most;
  }

  std::vector<const Plan*> delegates() const override {
    std::vector<const Plan*> parts;
    for (const Plan* part : {preactivation_, activation_, input_gradient_, wgrad_}) {
      if (part) parts.push_back(part);
    }
    return parts;
  }

 private:
  int64_t dz_bytes_;
  bool transposed_;
  const Plan *preactivation_ = nullptr, *activation_ = nullptr, *input_gradient_, *wgrad_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (problem.op != Op::kBackward) return {};
  return {{"separate", Tier::kTimed,
           [&device, problem] { return make_separate_backward(device, problem); }}};
}

}  // namespace

Problem input_gradient_part(const Problem& backward) {
  return for_parts(backward).linear(backward.transposed ? Op::kFprop : Op::kDgrad);
}

void run_input_gradient(const Plan& part, CUstream stream, const Buffers& all, int64_t dz_bytes) {
  Buffers buffers{};
  buffers[part.inputs[0].role] = dz_bytes ? all[kWorkspace] : all[kY];
  buffers[kW] = all[kW];
  buffers[part.problem.result()] = all[kDx];
  buffers[kWorkspace] = all[kWorkspace] + dz_bytes;
  part.engine->run(stream, buffers);
}

std::unique_ptr<Engine> make_separate_backward(Device& device, const Problem& backward) {
  return std::make_unique<SeparateBackward>(device, backward);
}

const Family kSeparateFamily = {"separate", candidates, nullptr};

}  // namespace jcc
