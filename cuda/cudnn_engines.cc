// cuDNN's engines: with the epilogue in the graph, or followed by our pass for it.
#include <optional>

#include "compile_slot.h"
#include "cudnn_graph.h"
#include "pointwise.h"

namespace jcc {
namespace {

// How far down the heuristic's list the tuner goes.
constexpr int kTimedPrecompiled = 24;
int timed_compiled() { return std::clamp(usable_cores(), 3, 8); }

// A plan, with the passes that fit it to the call's buffers.
class CudnnEngine : public Engine {
 public:
  CudnnEngine(Device& device, const Problem& problem, bool fused, std::unique_ptr<Engine> plan)
      : plan_(std::move(plan)),
        writes_weights_(problem.op == Op::kWgrad),
        features_(problem.features),
        per_feature_(problem.operand(kW).elements() / features_),
        weight_bytes_(transposed_weight_bytes(problem)) {
    if (weight_bytes_) transpose_.emplace(device, problem.dtype);
    if (!fused && problem.has_epilogue()) epilogue_.emplace(device, problem);
  }

  static int64_t transposed_weight_bytes(const Problem& problem) {
    return problem.taps_major ? aligned(problem.bytes(kW)) : 0;
  }

  void run(CUstream stream, const Buffers& buffers) const override {
    Buffers inner = buffers;
    if (transpose_) {
      inner[kW] = buffers[kWorkspace];
      inner[kWorkspace] += weight_bytes_;
      if (!writes_weights_)
        transpose_->run(stream, buffers[kW], inner[kW], per_feature_, features_);
    }
    plan_->run(stream, inner);
    if (transpose_ && writes_weights_) {
      transpose_->run(stream, inner[kW], buffers[kW], features_, per_feature_);
    }
    if (epilogue_) epilogue_->run(stream, buffers);
  }

  int64_t workspace() const override { return weight_bytes_ + plan_->workspace(); }
  std::string save() const override { return plan_->save(); }

 private:
  std::unique_ptr<Engine> plan_;
  bool writes_weights_;
  int64_t features_, per_feature_, weight_bytes_;
  std::optional<Transpose> transpose_;
  std::optional<Epilogue> epilogue_;
};

Problem graph_problem(const Problem& problem, bool fused) {
  Problem inner = fused ? problem : problem.linear(problem.op);
  inner.workspace -= CudnnEngine::transposed_weight_bytes(problem);
  inner.taps_major = false;
  return inner;
}

// Fused graphs of narrow groups are many times slower than their parts, and slow to compile.
bool worth_fusing(const Problem& p) {
  return p.has_epilogue() && p.dtype != Dtype::kFloat64 && p.channels / p.groups >= 8 &&
         p.features / p.groups >= 8;
}

template <bool kFused>
std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections& rejections) {
  if (problem.op == Op::kBackward || (kFused && !worth_fusing(problem))) return {};
  Problem inner = graph_problem(problem, kFused);
  if (inner.workspace < 0) {
    rejections.push_back("cudnn: the workspace cannot hold the transposed weights");
    return {};
  }
  std::vector<Candidate> list;
  int compiled = timed_compiled(), precompiled = kTimedPrecompiled;
  for (const CudnnConfig& config : cudnn_configs(device, inner, rejections)) {
    bool timed =
        config.list != CudnnList::kFallback && (config.compiles ? compiled : precompiled)-- > 0;
    list.push_back({(kFused ? "cudnn_fused:" : "cudnn:") + config.tag,
                    timed ? Tier::kTimed : Tier::kFallback, [&device, problem, inner, config] {
                      return std::make_unique<CudnnEngine>(device, problem, kFused,
                                                           build_cudnn_plan(device, inner, config));
                    }});
  }
  return list;
}

template <bool kFused>
std::unique_ptr<Engine> restore(Device& device, const Problem& problem, const std::string&,
                                const std::string& saved) {
  return std::make_unique<CudnnEngine>(
      device, problem, kFused, restore_cudnn_plan(device, graph_problem(problem, kFused), saved));
}

}  // namespace

const Family kCudnnFamily = {"cudnn", candidates<false>, restore<false>};
const Family kCudnnFusedFamily = {"cudnn_fused", candidates<true>, restore<true>};

}  // namespace jcc
