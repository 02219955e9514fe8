// Any engine for the convolution, and then a pass for its moments.
#include "engines/composed/summed.h"

#include "engines/composed/standing_by.h"
#include "engines/passes/pointwise.h"
#include "engines/plan.h"

namespace jcc {
namespace {

// The gradients of c + y and of s in (c + y)^2 * s, at c = 0 and s = 1/2, are y and y^2.
Problem pass_part(const Problem& p) {
  Problem part;
  part.op = Op::kBiasGrad;
  part.dtype = p.dtype;
  part.batch = p.moment_rows();
  part.features = p.values().shape.back();
  part.axes[2].y = p.values().elements() / part.features / part.batch;
  part.epilogue = {{"add", 0, Extent::kSample}, {"square"}, {"scale", 0.5, Extent::kSample}};
  part.saved_at = 0;
  part.input_ports = {{kSaved, p.values().dtype}};
  part.output_ports = {{gradient_of(0), Dtype::kFloat32}, {gradient_of(2), Dtype::kFloat32}};
  part.alignment = p.alignment;
  part.workspace = p.workspace;
  return part;
}

Problem convolution_part(Device& device, Problem p) {
  p.autotune &= !only_stands_by(device, p);
  p.moments = Extent::kNone;
  p.output_ports.resize(1);
  p.engine.clear();
  return p;
}

class MomentsPass : public Engine {
 public:
  MomentsPass(Device& device, const Problem& p)
      : result_(p.result()),
        half_(p.bytes(kMoments) / 2),
        pass_(make_pullback(device, pass_part(p))) {}

  void run(CUstream stream, const Buffers& all) const override {
    Buffers buffers{};
    buffers[kSaved] = all[result_];
    buffers[gradient_of(0)] = all[kMoments];
    buffers[gradient_of(2)] = all[kMoments] + half_;
    buffers[kWorkspace] = all[kWorkspace];
    pass_->run(stream, buffers);
  }

  int64_t workspace() const override { return pass_->workspace(); }

 private:
  Role result_;
  int64_t half_;
  std::unique_ptr<Engine> pass_;
};

class Summed : public Engine {
 public:
  Summed(Device& device, const Problem& p)
      : pass_(device, p), convolution_(plan_for(device, convolution_part(device, p).json())) {}

  void run(CUstream stream, const Buffers& buffers) const override {
    convolution_.engine->run(stream, buffers);
    pass_.run(stream, buffers);
  }

  int64_t workspace() const override {
    return std::max(pass_.workspace(), convolution_.engine->workspace());
  }
  std::vector<const Plan*> delegates() const override { return {&convolution_}; }

 private:
  MomentsPass pass_;
  const Plan& convolution_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (!problem.has(kMoments) || !problem.prologue.empty()) return {};  // `split` comes first.
  return {{"summed",
           Tier::kTimed,
           [&device, problem] { return std::make_unique<Summed>(device, problem); },
           {moments_source(problem)},
           {convolution_part(device, problem)}}};
}

}  // namespace

KernelSource moments_source(const Problem& problem) { return pass_source(pass_part(problem)); }

std::unique_ptr<Engine> make_moments_pass(Device& device, const Problem& problem) {
  return std::make_unique<MomentsPass>(device, problem);
}

const Family kSummedFamily = {"summed", candidates, nullptr, true};

}  // namespace jcc
