// cuDNN's engines: with the epilogue in the graph, or followed by our pass for it.
#include "engines/cudnn/engines.h"

#include <optional>

#include "engines/passes/helpers.h"
#include "engines/passes/pointwise.h"
#include "runtime/compile_slot.h"

namespace jcc {
namespace {

// How far down the heuristic's list the tuner goes, for plans that run a compiler and for others.
struct Quota {
  int compiled, precompiled;
};

// For a layer that cuDNN is unlikely to win, or where engines differ little.
constexpr int kFewPlans = 8;
constexpr int kMaxOrdinaryRow = 32;
constexpr double kLatePlanEffort = 0.05;  // Of a precompiled plan beyond those few.

// Hopper's precompiled plans were the best for 99% of such layers in ten networks.
bool is_ordinary(const Device& device, const Problem& p) {
  auto far = [](const Axis& axis) { return axis.dilation > 1 || axis.window > kMaxOrdinaryRow; };
  return device.architecture == 90 && p.on_tensor_cores() && !p.wide(p.result()) && p.groups == 1 &&
         p.rank < 3 && p.channels % 8 == 0 && p.features % 8 == 0 &&
         std::none_of(p.axes.begin(), p.axes.end(), far);
}

// Compiling cuDNN's plans can be most of a model's first step, so unlikely winners get few tries.
Quota timed_quota(Device& device, const Problem& p, bool fused, Rejections& rejections) {
  auto competes = [&](const Family& family) {
    return p.offers(family.name) && !family.candidates(device, p, rejections).empty();
  };
  if (p.families[0] == kBandedFamily.name && competes(kBandedFamily)) return {0, 0};
  if (competes(kStencilFamily)) return {0, kFewPlans};
  // With a stride, cuDNN often beats hopper.cu even where that is expected to win.
  if (!p.strided() && !p.wide(p.result()) && p.favours(kHopperFamily.name) &&
      competes(kHopperFamily))
    return {0, 6};
  if (is_ordinary(device, p) && !fused)
    return {p.op == Op::kWgrad && !p.small(), p.small() ? kFewPlans : 24};
  // The plans of a strided dgrad compile largely one at a time, however many cores there are.
  if (p.strided() && p.op == Op::kDgrad)
    return {is_ordinary(device, p) && competes(kStreamedFamily) ? 0 : 2, 24};
  if (p.small() || competes(kStreamedFamily)) return {2, 24};
  return {std::clamp(usable_cores(), 3, 8), 24};
}

// An operand that cuDNN takes with two of its axes exchanged, as a copy in the workspace.
struct Transposed {
  Role role;
  int64_t matrices, rows, columns;
  int64_t bytes;
};

// In the order in which they lead from the call's buffers to the plan's.
std::vector<Transposed> transposed_operands(const Problem& p) {
  std::vector<Transposed> list;
  auto add = [&](Role role, int64_t matrices, int64_t columns) {
    int64_t rows = p.operand(role).elements() / matrices / columns;
    list.push_back({role, matrices, rows, columns, aligned(p.bytes(role))});
  };
  if (p.taps_major) add(kW, 1, p.features);
  if (runs_channel_first(p)) {
    add(kX, p.batch, p.channels);
    add(kW, p.features, p.channels / p.groups);
    add(kY, p.batch, p.features);
  }
  return list;
}

int64_t total_bytes(const std::vector<Transposed>& operands) {
  int64_t total = 0;
  for (const Transposed& operand : operands) total += operand.bytes;
  return total;
}

// A plan, with the passes that fit it to the call's buffers.
class CudnnEngine : public Engine {
 public:
  CudnnEngine(Device& device, const Problem& problem, bool fused, std::unique_ptr<Engine> plan)
      : plan_(std::move(plan)), result_(problem.result()), copies_(transposed_operands(problem)) {
    for (const Transposed& copy : copies_)
      transposes_.emplace_back(device, problem.type(copy.role));
    if (!problem.epilogue.empty() && !fused) epilogue_.emplace(device, problem);
  }

  void run(CUstream stream, const Buffers& buffers) const override {
    run_from(0, stream, buffers);
    if (epilogue_) epilogue_->run(stream, buffers[result_], buffers);
  }

  int64_t workspace() const override { return total_bytes(copies_) + plan_->workspace(); }
  std::string save() const override { return plan_->save(); }

 private:
  void run_from(size_t copy, CUstream stream, const Buffers& outer) const {
    if (copy == copies_.size()) return plan_->run(stream, outer);
    const auto& [role, matrices, rows, columns, bytes] = copies_[copy];
    Buffers inner = outer;
    inner[role] = outer[kWorkspace];
    inner[kWorkspace] += bytes;
    if (role != result_)
      transposes_[copy].run(stream, outer[role], inner[role], matrices, rows, columns);
    run_from(copy + 1, stream, inner);
    if (role == result_)
      transposes_[copy].run(stream, inner[role], outer[role], matrices, columns, rows);
  }

  std::unique_ptr<Engine> plan_;
  Role result_;
  std::vector<Transposed> copies_;
  std::vector<Transpose> transposes_;
  std::optional<StepPass> epilogue_;
};

Problem graph_problem(const Problem& problem, bool fused) {
  Problem inner = fused ? problem : problem.linear(problem.op);
  inner.workspace -= total_bytes(transposed_operands(problem));
  inner.taps_major = false;
  return inner;
}

// Fused graphs of narrow groups are many times slower than their parts, and slow to compile.
bool worth_fusing(const Problem& p) {
  return !p.epilogue.empty() && cudnn_has_steps(p) && !runs_channel_first(p) &&
         p.channels / p.groups >= 8 && p.features / p.groups >= 8;
}

// cuDNN has no 1D convolution. Which engines take one depends on whether it is a row or a column.
// Each way comes with the ending of its engines' names.
std::vector<std::pair<Problem, std::string>> orientations(Problem row) {
  constexpr std::string_view kColumn = "_column";
  auto flat = [](const Axis& a) { return a.x == 1 && a.y == 1 && a.window == 1 && a.pad_low == 0; };
  if (!flat(row.axes[0]) || !flat(row.axes[1]) || flat(row.axes[2])) return {{row, ""}};
  Problem column = row;
  column.rank = std::max(2, row.rank);
  std::swap(column.axes[1], column.axes[2]);
  // A forced engine is looked for only where its name says.
  size_t ending = row.engine.find(kColumn);
  column.engine = ending == row.engine.npos ? "" : row.engine.substr(0, ending);
  if (ending != row.engine.npos) row.engine.clear();
  return {{column, std::string(kColumn)}, {row, ""}};
}

// Engine 0, or one without tensor cores, would win by default, though the fallback list may hold
// one that is many times faster.
bool fallbacks_may_win(const std::vector<CudnnConfig>& configs) {
  bool ranked = false, only_engine_0 = true, tensor_cores[2] = {};
  for (const CudnnConfig& config : configs) {
    bool fallback = config.list == CudnnList::kFallback;
    tensor_cores[fallback] |= config.tensor_cores;
    ranked |= !fallback;
    only_engine_0 &= fallback || config.tag == "eng0";
  }
  return ranked && (only_engine_0 || tensor_cores[true] > tensor_cores[false]);
}

// Empty if cuDNN is not to be asked.
std::vector<std::pair<Problem, std::string>> ways_to_ask(const Problem& problem, bool fused,
                                                         Rejections& rejections) {
  if (problem.op == Op::kBackward || problem.copies > 1 || !problem.prologue.empty()) return {};
  if (fused && !worth_fusing(problem)) return {};
  Problem inner = graph_problem(problem, fused);
  if (inner.workspace < 0) {
    rejections.push_back("cudnn: the workspace cannot hold the transposed operands");
    return {};
  }
  return orientations(inner);
}

struct Offer {
  Problem way;
  std::string ending;
  std::vector<CudnnConfig> configs;

  // Engines are numbered as they were added, and the old ones serve what the new ones refuse.
  int newness() const { return configs.empty() ? -1 : std::stoi(configs[0].tag.substr(3)); }
};

template <bool kFused>
std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections& rejections) {
  std::vector<Offer> offers;
  for (const auto& [way, ending] : ways_to_ask(problem, kFused, rejections))
    offers.push_back({way, ending, cudnn_configs(device, way, rejections)});
  if (offers.empty()) return {};
  if (offers.back().newness() > offers.front().newness()) std::swap(offers.front(), offers.back());
  std::vector<Candidate> list;
  Quota quota = timed_quota(device, problem, kFused, rejections);
  for (const auto& [way, ending, configs] : offers) {
    int64_t compiled = ceil_div(quota.compiled, offers.size()), precompiled = quota.precompiled;
    bool falls_back = !kFused && fallbacks_may_win(configs);
    // The fallback with tensor cores must be compiled.
    compiled = std::max<int64_t>(compiled, falls_back && quota.precompiled > kFewPlans);
    for (const CudnnConfig& config : configs) {
      bool timed = (config.list != CudnnList::kFallback || falls_back) &&
                   (config.compiles ? compiled : precompiled)-- > 0;
      Candidate& candidate = list.emplace_back(
          Candidate{(kFused ? "cudnn_fused:" : "cudnn:") + config.tag + ending,
                    timed ? Tier::kTimed : Tier::kFallback, [&device, problem, way = way, config] {
                      return std::make_unique<CudnnEngine>(device, problem, kFused,
                                                           build_cudnn_plan(device, way, config));
                    }});
      if (!config.compiles)
        candidate.effort = quota.precompiled - precompiled > kFewPlans ? kLatePlanEffort : 0;
    }
  }
  return list;
}

template <bool kFused>
std::unique_ptr<Engine> restore(Device& device, const Problem& problem, const std::string& saved) {
  return std::make_unique<CudnnEngine>(
      device, problem, kFused, restore_cudnn_plan(device, graph_problem(problem, kFused), saved));
}

}  // namespace

std::vector<CudnnConfig> bare_configs(const DescribedCard& card, const Problem& problem,
                                      Rejections& rejections) {
  std::vector<CudnnConfig> all;
  for (const auto& [way, ending] : ways_to_ask(problem, false, rejections)) {
    for (const CudnnConfig& config : cudnn_configs(card, way, rejections))
      all.emplace_back(config).tag += ending;
  }
  return all;
}

const Family kCudnnFamily = {"cudnn", candidates<false>, restore<false>};
const Family kCudnnFusedFamily = {"cudnn_fused", candidates<true>, restore<true>};

}  // namespace jcc
