#include "engines/composed/separate_backward.h"

#include <list>
#include <map>

#include "engines/direct/engine.h"
#include "engines/passes/pointwise.h"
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
bool stencil_wins(Device& device, const Problem& p) {
  Rejections ignored;
  bool likely = p.small() || (p.depthwise() && p.groups > 1 && p.taps() <= 25);
  return likely && p.offers(kStencilFamily.name) &&
         !kStencilFamily.candidates(device, p, ignored).empty();
}

enum Part { kValuesAgain, kPullback, kInputGradient, kWeightGradient, kPartCount };
using Parts = std::map<Part, Problem>;

Parts parts_of(const Problem& p) {
  Parts parts = {{kWeightGradient, weight_gradient_part(p)}};
  if (p.writes()) parts[kInputGradient] = input_gradient_part(p);
  if (p.recomputes()) parts[kValuesAgain] = for_parts(p).linear(Op::kFprop);
  if (p.has_activation() || p.sums_bias()) parts[kPullback] = pullback_part(p);
  return parts;
}

Parts tuned_parts(Device& device, Problem p) {
  p.autotune &= !stencil_wins(device, p);
  return parts_of(p);
}

Parts reference_parts(Problem p) {
  p.autotune = false;
  return parts_of(p);
}

// Nothing else reads them, so a reference needs only some of their elements.
bool is_sampled(Part part) { return part == kInputGradient || part == kWeightGradient; }

class SeparateBackward : public Engine {
 public:
  SeparateBackward(Device& device, const Problem& p, bool as_reference)
      : dz_bytes_(dz_bytes(p)), transposed_(p.transposed) {
    Parts parts = as_reference ? reference_parts(p) : tuned_parts(device, p);
    for (const auto& [part, q] : parts) {
      if (as_reference && is_sampled(part)) {
        plans_[part] =
            &sampled_.emplace_back(Plan{q, q.inputs(), q.outputs(), kDirectFamily.name,
                                        std::make_unique<DirectEngine>(device, q, true)});
      } else {
        start_planning(device, q.json());
      }
    }
    for (const auto& [part, q] : parts) {
      if (!plans_[part]) plans_[part] = &plan_for(device, q.json());
    }
  }

  void run(CUstream stream, const Buffers& all) const override {
    auto [fprop, pullback, input_gradient, wgrad] = plans_;
    CUdeviceptr dz = dz_bytes_ ? all[kWorkspace] : all[kY];
    auto run_part = [&](const Plan* part,
                        std::initializer_list<std::pair<Role, CUdeviceptr>> used) {
      Buffers buffers{};
      buffers[kWorkspace] = all[kWorkspace] + dz_bytes_;
      for (auto [role, address] : used) buffers[role] = address;
      if (part) part->engine->run(stream, buffers);
    };
    run_part(fprop, {{kX, all[kX]}, {kW, all[kW]}, {kY, dz}});
    run_part(pullback, {{kY, all[kY]},
                        {kSaved, fprop ? dz : all[kSaved]},
                        {operand_of(0), all[operand_of(0)]},
                        {kDz, dz},
                        {gradient_of(0), all[gradient_of(0)]}});
    if (input_gradient) run_input_gradient(*input_gradient, stream, all, dz_bytes_);
    run_part(wgrad,
             {{transposed_ ? kY : kX, all[kX]}, {transposed_ ? kX : kY, dz}, {kW, all[kDw]}});
  }

  int64_t workspace() const override {
    int64_t most = 0;
    for (const Plan* part : delegates()) most = std::max(most, part->engine->workspace());
    return dz_bytes_ + most;
  }

  std::vector<const Plan*> delegates() const override {
    std::vector<const Plan*> parts;
    for (const Plan* part : plans_) {
      if (part) parts.push_back(part);
    }
    return parts;
  }

 private:
  int64_t dz_bytes_;
  bool transposed_;
  std::array<const Plan*, kPartCount> plans_{};
  std::list<Plan> sampled_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (problem.op != Op::kBackward) return {};
  std::vector<Problem> parts;
  for (const auto& [part, q] : tuned_parts(device, problem)) parts.push_back(q);
  return {
      {"separate",
       Tier::kTimed,
       [&device, problem] { return std::make_unique<SeparateBackward>(device, problem, false); },
       {},
       parts}};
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

std::unique_ptr<Engine> make_backward_reference(Device& device, const Problem& backward) {
  return std::make_unique<SeparateBackward>(device, backward, true);
}

std::vector<KernelSource> backward_reference_sources(const Problem& backward) {
  std::vector<KernelSource> sources;
  for (const auto& [part, q] : parts_of(backward)) {
    if (is_sampled(part)) sources.push_back(DirectEngine::source(q));
    if (part == kPullback) sources.push_back(pass_source(q));
  }
  return sources;
}

const Family kSeparateFamily = {"separate", candidates, nullptr};

}  // namespace jcc
