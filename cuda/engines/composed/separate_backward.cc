#include "engines/composed/separate_backward.h"

#include "engines/plan.h"

namespace jcc {
namespace {

// dz takes the front of the workspace.
int64_t dz_bytes(const Problem& p) { return p.has_activation() ? aligned(p.bytes(kY)) : 0; }

// What a part may use of the whole.
Problem for_parts(Problem backward) {
  backward.engine.clear();
  backward.workspace -= dz_bytes(backward);
  return backward;
}

Problem pullback_part(const Problem& backward) {
  Operand dy = backward.operand(kY);
  Problem part;
  part.op = Op::kBiasGrad;
  part.dtype = backward.dtype;
  part.features = dy.shape.back();
  part.axes[2].y = dy.elements() / part.features;
  part.epilogue = backward.epilogue;
  part.alignment = backward.alignment;
  part.workspace = for_parts(backward).workspace;
  auto add = [&](std::vector<Port>& ports, Role role, bool present) {
    if (present) ports.push_back({role, backward.type(role)});
  };
  if (backward.has_activation()) part.saved_at = backward.saved_at;
  add(part.input_ports, kY, true);
  add(part.input_ports, kSaved, backward.has_activation());
  add(part.input_ports, operand_of(0), backward.has(operand_of(0)));
  add(part.output_ports, kDz, backward.has_activation());
  add(part.output_ports, gradient_of(0), backward.sums_bias());
  return part;
}

Problem weight_gradient_part(const Problem& backward) {
  Problem part = for_parts(backward).linear(Op::kWgrad);
  part.prologue = backward.prologue;
  return part;
}

// stencil.cu's one pass always wins for these, and tuning the parts would triple the compiling.
bool only_checks_another(Device& device, const Problem& p) {
  Rejections ignored;
  bool likely = p.small() || (p.depthwise() && p.groups > 1 && p.taps() <= 25);
  return likely && p.offers(kStencilFamily.name) &&
         !kStencilFamily.candidates(device, p, ignored).empty();
}

class SeparateBackward : public Engine {
 public:
  SeparateBackward(Device& device, Problem p) : dz_bytes_(dz_bytes(p)), transposed_(p.transposed) {
    p.autotune &= !only_checks_another(device, p);
    std::vector<std::pair<const Plan**, std::string>> parts = {
        {&wgrad_, weight_gradient_part(p).json()}};
    if (p.writes()) parts.emplace_back(&input_gradient_, input_gradient_part(p).json());
    if (p.recomputes()) parts.emplace_back(&fprop_, for_parts(p).linear(Op::kFprop).json());
    if (p.has_activation() || p.sums_bias())
      parts.emplace_back(&pullback_, pullback_part(p).json());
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
    run_part(fprop_, {{kX, all[kX]}, {kW, all[kW]}, {kY, dz}});
    run_part(pullback_, {{kY, all[kY]},
                         {kSaved, fprop_ ? dz : all[kSaved]},
                         {operand_of(0), all[operand_of(0)]},
                         {kDz, dz},
                         {gradient_of(0), all[gradient_of(0)]}});
    if (input_gradient_) run_input_gradient(*input_gradient_, stream, all, dz_bytes_);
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
    for (const Plan* part : {fprop_, pullback_, input_gradient_, wgrad_}) {
      if (part) parts.push_back(part);
    }
    return parts;
  }

 private:
  int64_t dz_bytes_;
  bool transposed_;
  const Plan *fprop_ = nullptr, *pullback_ = nullptr, *input_gradient_ = nullptr, *wgrad_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (problem.op != Op::kBackward) return {};
  return {{"separate", Tier::kTimed,
           [&device, problem] { return make_separate_backward(device, problem); }}};
}

}  // namespace

Problem input_gradient_part(const Problem& backward) {
  return for_parts(backward).input_gradient();
}

void run_input_gradient(const Plan& part, CUstream stream, const Buffers& all, int64_t dz_bytes) {
  Buffers buffers{};
  buffers[part.inputs[0].role] = dz_bytes ? all[kWorkspace] : all[kY];
  buffers[kW] = all[kW];
  const std::vector<Step>& steps = part.problem.epilogue;
  for (size_t i = 0; i < steps.size(); ++i) buffers[operand_of(i)] = all[operand_back(steps[i])];
  buffers[part.problem.result()] = all[kDx];
  buffers[kWorkspace] = all[kWorkspace] + dz_bytes;
  part.engine->run(stream, buffers);
}

std::unique_ptr<Engine> make_separate_backward(Device& device, const Problem& backward) {
  return std::make_unique<SeparateBackward>(device, backward);
}

const Family kSeparateFamily = {"separate", candidates, nullptr};

}  // namespace jcc
