#include "engines/composed/gating.h"

#include "engines/composed/standing_by.h"
#include "engines/plan.h"
#include "steps/source.h"

namespace jcc {
namespace {

constexpr int kThreads = 256;

// The gate's input goes to the workspace, unless the call gives it out.
int64_t front_bytes(const Problem& p) {
  return p.has(p.result()) ? 0 : aligned(p.bytes(p.result()));
}

Problem convolution_part(Device& device, Problem p) {
  p.autotune &= !only_stands_by(device, p);
  p.workspace -= front_bytes(p);
  p.output_ports = {{p.result(), p.dtype}};
  p.gate.clear();
  p.engine.clear();
  return p;
}

class Gating : public Engine {
 public:
  Gating(Device& device, const Problem& p)
      : result_(p.result()),
        gated_(p.operand(kGated)),
        front_bytes_(front_bytes(p)),
        pass_(Module::shared(device, gate_source(p)).kernel("gate_pass")),
        convolution_(plan_for(device, convolution_part(device, p).json())) {}

  void run(CUstream stream, const Buffers& outer) const override {
    Buffers inner = outer;
    if (front_bytes_) inner[result_] = outer[kWorkspace];
    inner[kWorkspace] += front_bytes_;
    convolution_.engine->run(stream, inner);
    pass_.launch(stream, ceil_div(gated_.bytes() / 16, kThreads), kThreads, inner[result_],
                 outer[kGated], gated_.elements(), gated_.shape.back());
  }

  int64_t workspace() const override { return front_bytes_ + convolution_.engine->workspace(); }
  std::vector<const Plan*> delegates() const override { return {&convolution_}; }

 private:
  Role result_;
  Operand gated_;
  int64_t front_bytes_;
  Kernel pass_;
  const Plan& convolution_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (!problem.has(kGated) || !problem.prologue.empty()) return {};  // `split` comes first.
  if (problem.workspace < front_bytes(problem)) return {};
  return {{"gating",
           Tier::kTimed,
           [&device, problem] { return std::make_unique<Gating>(device, problem); },
           {gate_source(problem)},
           {convolution_part(device, problem)}}};
}

}  // namespace

KernelSource gate_source(const Problem& problem) {
  return source_with_steps("gate.cu", problem).constant("THREADS", kThreads);
}

const Family kGatingFamily = {"gating", candidates, nullptr, false, true};

}  // namespace jcc
