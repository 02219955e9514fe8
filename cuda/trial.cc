#include "trial.h"

#include <cmath>

#include "direct_engine.h"
#include "separate_backward.h"

namespace jcc {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxSamples = 1 << 17;
constexpr int64_t kMinSamples = 64;
// Bounds the products that the reference works through.
constexpr int64_t kReferenceTerms = int64_t{1} << 27;

const Module& trial_module(Device& device, const Problem& problem) {
  return Module::shared(device, KernelSource("trial.cu", problem.dtype));
}

// The error allowed, relative to an output's size plus the typical one's.
double tolerance(const Problem& p) {
  Problem longest = p.op == Op::kBackward ? p.linear(Op::kWgrad) : p;
  double growth = std::max(64.0, 4 * std::sqrt(double(DirectEngine::terms(longest))));
  double summation = growth * (p.dtype == Dtype::kFloat64 ? 0x1p-53 : 0x1p-24);
  if (p.dtype == Dtype::kBfloat16) return 0x1p-5 + summation;
  if (p.dtype == Dtype::kFloat16 || (p.dtype == Dtype::kFloat32 && p.tf32)) {
    return 0x1p-7 + summation;
  }
  return summation;
}

}  // namespace

void Trial::prepare(Device& device, const Problem& problem) {
  trial_module(device, problem);
  if (problem.op != Op::kBackward) DirectEngine(device, problem);
}

Trial::Trial(Device& device, const Problem& problem)
    : device_(device),
      problem_(problem),
      turn_(device.timing),
      module_(trial_module(device, problem)),
      stream_(JCC_FUNCTION(kDriver, cuStreamDestroy)),
      start_(JCC_FUNCTION(kDriver, cuEventDestroy)),
      stop_(JCC_FUNCTION(kDriver, cuEventDestroy)) {
  JCC_DRIVER(cuStreamCreate, stream_.address(), CU_STREAM_NON_BLOCKING);
  JCC_DRIVER(cuEventCreate, start_.address(), CU_EVENT_DEFAULT);
  JCC_DRIVER(cuEventCreate, stop_.address(), CU_EVENT_DEFAULT);
  for (const auto& operands : {problem.inputs(), problem.outputs()}) {
    for (const Operand& operand : operands) {
      buffers_[operand.role] = allocate(problem.bytes(operand.role));
    }
  }
  buffers_[kWorkspace] = allocate(std::max<int64_t>(problem.workspace, 1));
  gathered_ = allocate(kMaxSamples * sizeof(double));
  fill_inputs(false);
}

Trial::~Trial() { JCC_FUNCTION(kDriver, cuStreamSynchronize)(stream_); }

CUdeviceptr Trial::allocate(int64_t bytes) {
  auto& memory = memory_.emplace_back(JCC_FUNCTION(kDriver, cuMemFree));
  JCC_DRIVER(cuMemAlloc, memory.address(), bytes);
  return memory;
}

// With `with_nan`, the first input's channel 0 is NaN throughout.
void Trial::fill_inputs(bool with_nan) {
  Kernel fill = module_.kernel("fill");
  std::vector<Operand> inputs = problem_.inputs();
  for (const Operand& input : inputs) {
    // Weights are scaled so that activations do not saturate and hide errors.
    float scale = 1;
    if (input.role == kW) {
      Problem sums = problem_.op == Op::kBackward ? problem_.linear(Op::kFprop) : problem_;
      scale = 2 / std::sqrt(float(DirectEngine::terms(sums)));
    }
    int64_t nan_period = with_nan && &input == &inputs[0] ? input.shape.back() : 0;
    fill.launch(stream_, ceil_div(input.elements(), kThreads), kThreads, buffers_[input.role],
                input.elements(), int(input.role), scale, nan_period);
  }
}

// All bits set is a NaN in every dtype.
void Trial::poison_outputs() {
  for (const Operand& output : problem_.outputs()) {
    JCC_DRIVER(cuMemsetD8Async, buffers_[output.role], 0xff, problem_.bytes(output.role), stream_);
  }
  JCC_DRIVER(cuMemsetD8Async, buffers_[kWorkspace], 0xff, problem_.workspace, stream_);
}

double Trial::time(const Engine& engine, int repeats) {
  // The events are part of the graph, so that a busy host cannot add to the time.
  Owned<CUgraph> graph(JCC_FUNCTION(kDriver, cuGraphDestroy));
  JCC_DRIVER(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    JCC_DRIVER(cuEventRecordWithFlags, start_, stream_, CU_EVENT_RECORD_EXTERNAL);
    for (int i = 0; i < repeats; ++i) engine.run(stream_, buffers_);
    JCC_DRIVER(cuEventRecordWithFlags, stop_, stream_, CU_EVENT_RECORD_EXTERNAL);
  } catch (...) {
    JCC_FUNCTION(kDriver, cuStreamEndCapture)(stream_, graph.address());
    throw;
  }
  JCC_DRIVER(cuStreamEndCapture, stream_, graph.address());
  Owned<CUgraphExec> executable(JCC_FUNCTION(kDriver, cuGraphExecDestroy));
  JCC_DRIVER(cuGraphInstantiateWithFlags, executable.address(), graph, 0);

  auto milliseconds = [&] {
    JCC_DRIVER(cuGraphLaunch, executable, stream_);
    JCC_DRIVER(cuStreamSynchronize, stream_);
    float elapsed;
    JCC_DRIVER(cuEventElapsedTime, &elapsed, start_, stop_);
    return elapsed;
  };
  float best = milliseconds();
  if (best < 10) best = std::min(best, milliseconds());
  return 1000.0 * best / repeats;
}

int64_t Trial::samples(const Operand& output) const {
  int64_t affordable =
      problem_.op == Op::kBackward ? kMaxSamples : kReferenceTerms / DirectEngine::terms(problem_);
  return std::min(output.elements(), std::clamp(affordable, kMinSamples, kMaxSamples));
}

Trial::Values Trial::read_outputs() {
  Kernel gather = module_.kernel("gather");
  Values values;
  for (const Operand& output : problem_.outputs()) {
    int64_t count = samples(output);
    gather.launch(stream_, ceil_div(count, kThreads), kThreads, buffers_[output.role], gathered_,
                  output.elements(), count);
    JCC_DRIVER(cuMemcpyDtoHAsync, values.emplace_back(count).data(), gathered_,
               count * sizeof(double), stream_);
    JCC_DRIVER(cuStreamSynchronize, stream_);
  }
  return values;
}

Trial::Values Trial::outputs_of(const Engine& engine) {
  poison_outputs();
  engine.run(stream_, buffers_);
  return read_outputs();
}

Trial::Values Trial::reference() {
  if (problem_.op == Op::kBackward) return outputs_of(*make_separate_backward(device_, problem_));
  poison_outputs();
  DirectEngine(device_, problem_).run_samples(stream_, buffers_, samples(problem_.outputs()[0]));
  return read_outputs();
}

bool Trial::close(const Values& found, const Values& expected) const {
  double allowed = tolerance(problem_);
  std::vector<Operand> outputs = problem_.outputs();
  for (size_t output = 0; output < found.size(); ++output) {
    // From the inputs' scale, since a short output may be small by chance.
    Role role = outputs[output].role;
    bool over_pixels = role == kW || role == kDw || role == kDbias;
    double typical = over_pixels ? std::sqrt(DirectEngine::terms(problem_.linear(Op::kWgrad))) : 1;
    typical *= role == kDx ? std::sqrt(std::max(1.0, double(problem_.features) / problem_.channels))
                           : 1.0 / 3;
    for (size_t i = 0; i < found[output].size(); ++i) {
      double want = expected[output][i];
      if (!(std::abs(found[output][i] - want) <= allowed * (std::abs(want) + typical)))
        return false;
    }
  }
  return true;
}

bool Trial::same_nans(const Values& found, const Values& expected) const {
  for (size_t output = 0; output < found.size(); ++output) {
    for (size_t i = 0; i < found[output].size(); ++i) {
      bool has = std::isnan(found[output][i]), should = std::isnan(expected[output][i]);
      if (should ? !has : has && problem_.isolated_groups) return false;
    }
  }
  return true;
}

Trial::Verdict Trial::check(const Engine& engine) {
  if (!close(outputs_of(engine), reference())) return Verdict::kWrong;
  // Some engines' relu turns a NaN into 0, and some multiply other groups by zeros.
  bool forward = problem_.op == Op::kFprop || problem_.op == Op::kDgrad;
  if (!forward || (problem_.activation != "relu" && !problem_.isolated_groups)) {
    return Verdict::kRight;
  }
  fill_inputs(true);
  bool same = same_nans(outputs_of(engine), reference());
  fill_inputs(false);
  return same ? Verdict::kRight : Verdict::kMishandlesNan;
}

}  // namespace jcc
