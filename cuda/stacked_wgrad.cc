// A wgrad for each copy as one grouped wgrad, with the copies moved next to the channels.
#include "plans.h"
#include "pointwise.h"

namespace jcc {
namespace {

int64_t staging_bytes(const Problem& p) {
  return aligned(p.bytes(kX)) + aligned(p.bytes(kY)) + aligned(p.bytes(kW));
}

Problem grouped(const Problem& p) {
  Problem inner = p;
  inner.engine.clear();
  inner.batch /= p.copies;
  inner.channels *= p.copies, inner.features *= p.copies, inner.groups *= p.copies;
  inner.copies = 1;
  inner.taps_major = false;
  inner.isolated_groups = true;
  inner.workspace -= staging_bytes(p);
  return inner;
}

class StackedWgrad : public Engine {
 public:
  StackedWgrad(Device& device, const Problem& problem)
      : problem_(problem),
        inner_(plan_for(device, grouped(problem).json())),
        transpose_(device, problem.dtype) {}

  void run(CUstream stream, const Buffers& outer) const override {
    const Problem& p = problem_;
    Buffers inner{};
    inner[kWorkspace] = outer[kWorkspace];
    for (Role role : {kX, kY, kW}) {
      inner[role] = inner[kWorkspace];
      inner[kWorkspace] += aligned(p.bytes(role));
    }
    for (auto [role, width] : {std::pair{kX, p.channels}, {kY, p.features}}) {
      int64_t pixels = p.operand(role).elements() / p.copies / width;
      transpose_.run_on_lines(stream, outer[role], inner[role], p.copies, pixels,
                              width * p.item_size());
    }
    inner_.engine->run(stream, inner);
    transpose_.run(stream, inner[kW], outer[kW], p.copies, p.features, p.taps() * p.channels);
  }

  int64_t workspace() const override {
    return staging_bytes(problem_) + inner_.engine->workspace();
  }
  std::vector<const Plan*> delegates() const override { return {&inner_}; }

 private:
  Problem problem_;
  const Plan& inner_;
  Transpose transpose_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (problem.copies == 1 || grouped(problem).workspace < 0) return {};
  return {{"stacked", Tier::kFallback,
           [&device, problem] { return std::make_unique<StackedWgrad>(device, problem); }}};
}

}  // namespace

const Family kStackedFamily = {"stacked", candidates, nullptr};

}  // namespace jcc
