#include "engines/cudnn/errata.h"

#include <algorithm>

namespace jcc {
namespace {

constexpr int64_t kUnfixed = INT64_MAX;

bool float32_padded_unevenly(const Problem& p, int) {
  auto uneven = [](const Axis& a) { return a.pad_low != a.pad_high(); };
  return p.dtype == Dtype::kFloat32 && std::any_of(p.axes.begin(), p.axes.end(), uneven);
}
bool must_repeat(const Problem& p, int) { return p.deterministic || p.depthwise(); }
bool on_sm_12x(const Problem&, int architecture) { return architecture / 10 == 12; }
bool volume(const Problem& p, int) { return p.rank == 3; }

constexpr const char* kOurs = "seen on an H100 with cuDNN 9.19";
constexpr const char* kUneven = "it reads beyond its tensors when the padding is uneven";
constexpr const char* kCublas = "it can reach a cuBLASLt kernel that makes illegal accesses";
constexpr const char* kSm120 = "pytorch/pytorch#190112";
constexpr const char* kWrong = "it can give wrong results";

constexpr Erratum kErrata[] = {
    {Op::kWgrad, 1, 0, kUnfixed, float32_padded_unevenly, kUneven, kOurs},
    {Op::kWgrad, 20, 0, kUnfixed, float32_padded_unevenly, kUneven, kOurs},
    {Op::kFprop, 5, 92301, 92400, must_repeat, "its results vary", "pytorch/pytorch#188318"},
    // cuBLAS 13.6.1 mends these, but which cuBLAS cuDNN loads is not known here.
    {Op::kFprop, 58, 92300, kUnfixed, on_sm_12x, kCublas, kSm120},
    {Op::kDgrad, 63, 92300, kUnfixed, on_sm_12x, kCublas, kSm120},
    {Op::kWgrad, 63, 92300, kUnfixed, on_sm_12x, kCublas, kSm120},
    {Op::kFprop, 23, 90800, 91500, volume, kWrong, "pytorch/pytorch#163539"},
    {Op::kDgrad, 23, 0, kUnfixed, volume, kWrong, "pytorch/pytorch#171747"},
};

}  // namespace

const Erratum* find_erratum(const Problem& problem, const std::string& tag, int architecture,
                            int64_t version) {
  // A graph with steps or a wider result has engines of its own, which are numbered afresh.
  if (!problem.epilogue.empty() || problem.wide(problem.result())) return nullptr;
  std::string engine = tag.substr(0, tag.find('_'));
  for (const Erratum& erratum : kErrata) {
    if (erratum.op == problem.op && engine == "eng" + std::to_string(erratum.engine) &&
        version >= erratum.first_version && version < erratum.fixed_version &&
        erratum.applies(problem, architecture)) {
      return &erratum;
    }
  }
  return nullptr;
}

}  // namespace jcc
