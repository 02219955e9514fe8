// A wgrad for each copy as a grouped wgrad, with the copies moved next to the channels.
#include <algorithm>

#include "engines/passes/helpers.h"
#include "engines/plan.h"

namespace jcc {
namespace {

int64_t bytes_of_copies(const Problem& p, Role role, int64_t copies) {
  return p.bytes(role) / p.copies * copies;
}

int64_t staging_bytes(const Problem& p, int64_t copies) {
  int64_t total = 0;
  for (Role role : {kX, kY, kW}) total += aligned(bytes_of_copies(p, role, copies));
  return total;
}

// The copies go in equal rounds that fit half of the workspace. The rest is the inner engine's.
int64_t copies_in_a_round(const Problem& p) {
  int64_t most = std::max<int64_t>(1, p.workspace / 2 / staging_bytes(p, 1));
  return ceil_div(p.copies, ceil_div(p.copies, most));
}

Problem grouped(const Problem& p) {
  int64_t copies = copies_in_a_round(p);
  Problem inner = p;
  inner.engine.clear();
  inner.batch /= p.copies;
  inner.channels *= copies, inner.features *= copies, inner.groups *= copies;
  inner.copies = 1;
  inner.families = {"cudnn", "direct"};
  inner.taps_major = false;
  inner.isolated_groups = true;
  inner.workspace -= staging_bytes(p, copies);
  return inner;
}

class StackedWgrad : public Engine {
 public:
  StackedWgrad(Device& device, const Problem& problem)
      : problem_(problem),
        round_(copies_in_a_round(problem)),
        inner_(plan_for(device, grouped(problem).json())),
        transpose_(device, problem.type(kW)) {}

  void run(CUstream stream, const Buffers& outer) const override {
    // The last round may repeat a few copies, so that one plan serves all.
    for (int64_t first = 0; first < problem_.copies; first += round_) {
      run_round(stream, outer, std::min(first, problem_.copies - round_));
    }
  }

  int64_t workspace() const override {
    return staging_bytes(problem_, round_) + inner_.engine->workspace();
  }
  std::vector<const Plan*> delegates() const override { return {&inner_}; }

 private:
  void run_round(CUstream stream, Buffers outer, int64_t first) const {
    const Problem& p = problem_;
    Buffers inner{};
    inner[kWorkspace] = outer[kWorkspace];
    for (Role role : {kX, kY, kW}) {
      outer[role] += bytes_of_copies(p, role, first);
      inner[role] = inner[kWorkspace];
      inner[kWorkspace] += aligned(bytes_of_copies(p, role, round_));
    }
    for (auto [role, width] : {std::pair{kX, p.channels}, {kY, p.features}}) {
      int64_t pixels = p.operand(role).elements() / p.copies / width;
      transpose_.run_on_lines(stream, outer[role], inner[role], round_, pixels,
                              width * p.item_size());
    }
    inner_.engine->run(stream, inner);
    transpose_.run(stream, inner[kW], outer[kW], round_, p.features, p.taps() * p.channels);
  }

  Problem problem_;
  int64_t round_;
  const Plan& inner_;
  Transpose transpose_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (problem.copies == 1 || !problem.prologue.empty() || grouped(problem).workspace < 0) return {};
  return {{"stacked",
           Tier::kFallback,
           [&device, problem] { return std::make_unique<StackedWgrad>(device, problem); },
           {},
           {grouped(problem)}}};
}

}  // namespace

const Family kStackedFamily = {"stacked", candidates, nullptr};

}  // namespace jcc
