#include "tuner/families.h"

#include <algorithm>

namespace jcc {
namespace {

const std::array kFamilies = {&kStencilFamily,  &kBandedFamily,     &kHopperFamily,
                              &kStreamedFamily, &kSeparateFamily,   &kSplitFamily,
                              &kStackedFamily,  &kSummedFamily,     &kGatingFamily,
                              &kCudnnFamily,    &kCudnnFusedFamily, &kDirectFamily};

constexpr int kMaxFastTaps = 27, kMaxFastStride = 2, kMinGatheredTaps = 9;

// For a layer that was not stated for it. It wins where it saves a pass, or in a wgrad that reads
// each tile for many taps.
bool hopper_leads_anyway(const Problem& p) {
  auto far = [](const Axis& axis) { return axis.stride > kMaxFastStride; };
  if (p.taps() > kMaxFastTaps || std::any_of(p.axes.begin(), p.axes.end(), far)) return false;
  if (p.op == Op::kBackward) return !p.strided();
  if (!p.prologue.empty()) return false;
  return p.op == Op::kWgrad ? p.taps() >= kMinGatheredTaps : !p.epilogue.empty();
}

// The route lists the kernels for which a layer was not stated last, but they are often the best.
std::vector<std::string> in_order_of_promise(const Problem& p) {
  std::vector<std::string> names = p.families;
  auto move_before_any = [&](const Family& family, std::vector<std::string> others) {
    auto from = std::find(names.begin(), names.end(), family.name);
    if (from == names.end()) return;
    std::rotate(std::find_first_of(names.begin(), from, others.begin(), others.end()), from,
                from + 1);
  };
  move_before_any(kStreamedFamily, {kSummedFamily.name, kGatingFamily.name, kCudnnFamily.name});
  if (hopper_leads_anyway(p)) move_before_any(kHopperFamily, {kSeparateFamily.name});
  return names;
}

}  // namespace

// A stored program may name a family that this build no longer has.
std::vector<const Family*> families_of(const Problem& problem) {
  std::vector<const Family*> list;
  for (const std::string& name : in_order_of_promise(problem)) {
    std::copy_if(
        kFamilies.begin(), kFamilies.end(), std::back_inserter(list), [&](const Family* family) {
          return name == family->name && (family->gives_moments || !problem.has(kMoments)) &&
                 (family->gives_gate || !problem.has(kGated));
        });
  }
  return list;
}

std::vector<Candidate> all_candidates(Device& device, const Problem& problem,
                                      Rejections& rejections) {
  std::vector<Candidate> all;
  for (const Family* family : families_of(problem)) {
    for (Candidate& candidate : family->candidates(device, problem, rejections)) {
      all.push_back(std::move(candidate));
    }
  }
  std::stable_sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.tier < b.tier; });
  return all;
}

}  // namespace jcc
