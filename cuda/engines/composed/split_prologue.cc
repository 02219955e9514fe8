// The prologue as a pass into the workspace, and then any engine for the rest.
#include <algorithm>

#include "engines/passes/pointwise.h"
#include "engines/plan.h"

namespace jcc {
namespace {

int64_t front_bytes(const Problem& p) { return aligned(p.bytes(p.prologue_of)); }

// The prologue, as the epilogue of the convolution that makes its tensor.
Problem pass_part(const Problem& p) {
  Problem part = p.linear(p.prologue_of == kX ? Op::kDgrad : Op::kFprop);
  part.epilogue = p.prologue;
  for (size_t i = 0; i < p.prologue.size(); ++i) {
    if (p.prologue[i].extent != Extent::kNone)
      part.input_ports.push_back({operand_of(i), p.type(p.input_operand(i))});
  }
  return part;
}

Problem convolution_part(Problem p) {
  p.workspace -= front_bytes(p);
  auto of_prologue = [&](const Port& port) { return port.role >= p.input_operand(0); };
  auto& ports = p.input_ports;
  ports.erase(std::remove_if(ports.begin(), ports.end(), of_prologue), ports.end());
  p.prologue.clear();
  p.engine.clear();
  return p;
}

class SplitPrologue : public Engine {
 public:
  SplitPrologue(Device& device, const Problem& p)
      : role_(p.prologue_of),
        first_operand_(p.input_operand(0)),
        front_bytes_(front_bytes(p)),
        pass_(device, pass_part(p)),
        convolution_(plan_for(device, convolution_part(p).json())) {}

  void run(CUstream stream, const Buffers& outer) const override {
    Buffers inner = outer;
    inner[role_] = outer[kWorkspace];
    inner[kWorkspace] += front_bytes_;
    Buffers of_pass = inner;
    std::copy(outer.begin() + first_operand_, outer.begin() + kGradient,
              of_pass.begin() + kOperand);
    pass_.run(stream, outer[role_], of_pass);
    convolution_.engine->run(stream, inner);
  }

  int64_t workspace() const override { return front_bytes_ + convolution_.engine->workspace(); }
  std::vector<const Plan*> delegates() const override { return {&convolution_}; }

 private:
  Role role_, first_operand_;
  int64_t front_bytes_;
  StepPass pass_;
  const Plan& convolution_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (problem.prologue.empty() || problem.op == Op::kBackward) return {};
  if (problem.workspace < front_bytes(problem)) return {};
  return {{"split",
           Tier::kTimed,
           [&device, problem] { return std::make_unique<SplitPrologue>(device, problem); },
           {pass_source(pass_part(problem))},
           {convolution_part(problem)}}};
}

}  // namespace

const Family kSplitFamily = {"split", candidates, nullptr, true, true};

}  // namespace jcc
