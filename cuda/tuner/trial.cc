#include "tuner/trial.h"

#include <chrono>
#include <cmath>

#include "engines/composed/separate_backward.h"
#include "engines/composed/summed.h"
#include "engines/cudnn/handles.h"
#include "engines/direct/engine.h"

namespace jcc {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxSamples = DirectEngine::kMaxSamples;
constexpr double kMomentsTolerance = 0x1p-12;  // Both sides sum the same values in float32.
constexpr double kLargestGateFactor = 4;       // Each half multiplies the other's error.
constexpr int kMaxLaps = 6;
constexpr double kHeadStartPerRun = 50;  // Microseconds: about what queuing a run takes at most.
constexpr double kLongLap = 10000;       // Microseconds: one lap this long is enough.

KernelSource trial_source(Dtype dtype) { return {"trial.cu", dtype}; }

const Module& trial_module(Device& device, Dtype dtype) {
  return Module::shared(device, trial_source(dtype));
}

std::unique_ptr<Engine> make_reference(Device& device, const Problem& p) {
  if (p.op == Op::kBackward) return make_backward_reference(device, p);
  return std::make_unique<DirectEngine>(device, p, true);
}

// The elements of an output that the reference writes, at most.
int64_t samples_of(const Problem& p, Role output) {
  if (p.op != Op::kBackward) return DirectEngine::samples(p);
  if (output == kDx) return DirectEngine::samples(p.input_gradient());
  return output == kDw ? DirectEngine::samples(p.linear(Op::kWgrad)) : kMaxSamples;
}

// The error allowed, relative to an output's size plus the typical one's.
double tolerance(const Problem& p) {
  Problem longest = p.op == Op::kBackward ? p.linear(Op::kWgrad) : p;
  double growth = std::max(64.0, 4 * std::sqrt(double(DirectEngine::terms(longest))));
  double summation = growth * (p.dtype == Dtype::kFloat64 ? 0x1p-53 : 0x1p-24);
  // Nothing on the way to this float32 result may be rounded to 16 bits.
  if (p.op != Op::kBackward && p.wide(p.result()) && p.prologue.empty()) return 0x1p-11 + summation;
  if (p.dtype == Dtype::kBfloat16) return 0x1p-5 + summation;
  if (p.dtype == Dtype::kFloat16 || (p.dtype == Dtype::kFloat32 && p.tf32)) {
    return 0x1p-7 + summation;
  }
  return summation;
}

// How much the steps can magnify an error in the sum.
double steepness(const Problem& p) {
  double product = p.gate.empty() ? 1 : kLargestGateFactor;
  for (const Step& step : p.gate) product *= std::max(1.0, std::abs(step.constant));
  for (const Step& step : p.epilogue) product *= std::max(1.0, std::abs(step.constant));
  return product;
}

int64_t bytes_needed(const Problem& problem) {
  int64_t total = problem.workspace + kMaxSamples * sizeof(double);
  for (const auto& operands : {problem.inputs(), problem.outputs()}) {
    for (const Operand& operand : operands) total += operand.bytes();
  }
  return total;
}

}  // namespace

void Trial::require_room(Device& device, const Problem& problem) {
  if (device.has_free_memory(bytes_needed(problem))) return;
  std::lock_guard turn(device.timing);  // Another trial may be holding the memory.
  device.require_free_memory(bytes_needed(problem));
}

std::vector<KernelSource> Trial::kernels(const Problem& problem) {
  std::vector<KernelSource> all = problem.op == Op::kBackward
                                      ? backward_reference_sources(problem)
                                      : std::vector{DirectEngine::source(problem)};
  if (problem.has(kMoments)) all.push_back(moments_source(problem));
  for (const auto& ports : {problem.input_ports, problem.output_ports}) {
    for (const Port& port : ports) all.push_back(trial_source(port.dtype));
  }
  return all;
}

void Trial::prepare(Device& device, const Problem& problem) {
  for (const KernelSource& source : kernels(problem)) Module::shared(device, source);
  make_reference(device, problem);
  if (problem.has(kMoments)) make_moments_pass(device, problem);
}

Trial::Trial(Device& device, const Problem& problem)
    : device_(device),
      problem_(problem),
      turn_(device.timing),
      module_(trial_module(device, problem.dtype)),
      stream_(device.trial_stream),
      start_(JCC_FUNCTION(kDriver, cuEventDestroy)),
      stop_(JCC_FUNCTION(kDriver, cuEventDestroy)) {
  device.require_free_memory(bytes_needed(problem));
  JCC_DRIVER(cuEventCreate, start_.address(), CU_EVENT_DEFAULT);
  JCC_DRIVER(cuEventCreate, stop_.address(), CU_EVENT_DEFAULT);
  for (const auto& operands : {problem.inputs(), problem.outputs()}) {
    for (const Operand& operand : operands) {
      buffers_[operand.role] = allocate(problem.bytes(operand.role));
    }
  }
  buffers_[kWorkspace] = allocate(std::max<int64_t>(problem.workspace, 1));
  gathered_ = allocate(kMaxSamples * sizeof(double));
  for (const Operand& input : problem.inputs()) fill(input);
}

Trial::~Trial() {
  JCC_FUNCTION(kDriver, cuStreamSynchronize)(stream_);
  CudnnHandles::release_thread(device_);
}

CUdeviceptr Trial::allocate(int64_t bytes) {
  auto& memory = memory_.emplace_back(JCC_FUNCTION(kDriver, cuMemFree));
  JCC_DRIVER(cuMemAlloc, memory.address(), bytes);
  return memory;
}

void Trial::fill(const Operand& input, int64_t first, int64_t nan_period) {
  // Weights are scaled so that activations do not saturate and hide errors.
  float scale = 1;
  if (input.role == kW) {
    Problem sums = problem_.op == Op::kBackward
                       ? problem_.linear(problem_.transposed ? Op::kDgrad : Op::kFprop)
                       : problem_;
    scale = 2 / std::sqrt(float(DirectEngine::terms(sums)));
  }
  int64_t count = input.elements() - first;
  CUdeviceptr start = buffers_[input.role] + first * size_of(input.dtype);
  trial_module(device_, input.dtype)
      .kernel("fill")
      .launch(stream_, ceil_div(count, kThreads), kThreads, start, count, int(input.role), scale,
              nan_period);
}

// All bits set is a NaN in every dtype.
void Trial::poison_outputs(Role spared) {
  for (const Operand& output : problem_.outputs()) {
    if (output.role == spared) continue;
    JCC_DRIVER(cuMemsetD8Async, buffers_[output.role], 0xff, problem_.bytes(output.role), stream_);
  }
  JCC_DRIVER(cuMemsetD8Async, buffers_[kWorkspace], 0xff, problem_.workspace, stream_);
}

// The stream waits while the runs are queued, so that a busy host does not add to their time.
// A CUDA graph would do that too, but another thread's device-wide sync crashes its capture.
Trial::Lap Trial::lap(const Engine& engine, int repeats, double head_start) {
  auto began = std::chrono::steady_clock::now();
  module_.kernel("idle").launch(stream_, 1, 1, uint64_t(1000 * head_start));
  JCC_DRIVER(cuEventRecord, start_, stream_);
  for (int i = 0; i < repeats; ++i) engine.run(stream_, buffers_);
  JCC_DRIVER(cuEventRecord, stop_, stream_);
  std::chrono::duration<double, std::micro> queuing = std::chrono::steady_clock::now() - began;
  JCC_DRIVER(cuStreamSynchronize, stream_);
  float milliseconds;
  JCC_DRIVER(cuEventElapsedTime, &milliseconds, start_, stop_);
  return {1000.0 * milliseconds, queuing.count()};
}

double Trial::time(const Engine& engine, int repeats, double hopeless) {
  double best = INFINITY, head_start = kHeadStartPerRun * (repeats + 2);
  for (int laps = 0, fair = 0; laps < kMaxLaps && fair < (best < kLongLap ? 2 : 1); ++laps) {
    auto [running, queuing] = lap(engine, repeats, head_start);
    best = std::min(best, running);
    // A lap is too long by no more than the host was late.
    double late = std::max(0.0, queuing - head_start);
    if (running - late > hopeless * repeats) break;
    if (late < 0.01 * running) ++fair;
    head_start = 2 * std::min(head_start, queuing);
  }
  return best / repeats;
}

Trial::Values Trial::read_outputs() {
  Values values;
  for (const Operand& output : problem_.outputs()) {
    int64_t count = std::min(output.elements(), samples_of(problem_, output.role));
    Kernel gather = trial_module(device_, output.dtype).kernel("gather");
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
  if (problem_.has(kMoments)) {
    // Those of the result that the engine has just written, which rounds in its own way.
    make_moments_pass(device_, problem_)->run(stream_, buffers_);
  }
  poison_outputs(kMoments);
  make_reference(device_, problem_)->run(stream_, buffers_);
  return read_outputs();
}

double Trial::excess(const Values& found, const Values& expected) const {
  double worst = 0;
  std::vector<Operand> outputs = problem_.outputs();
  for (size_t output = 0; output < found.size(); ++output) {
    // From the inputs' scale, since a short output may be small by chance.
    Role role = outputs[output].role;
    bool over_pixels = role == kW || role == kDw || role == gradient_of(0);
    double typical = over_pixels ? std::sqrt(DirectEngine::terms(problem_.linear(Op::kWgrad))) : 1;
    double widening = double(problem_.operand(kY).shape.back()) / problem_.operand(kX).shape.back();
    typical *= role == kDx ? std::sqrt(std::max(1.0, widening)) : 1.0 / 3;
    typical *= steepness(problem_);
    double allowed = role == kMoments ? kMomentsTolerance : tolerance(problem_);
    if (role == kMoments)
      typical = std::sqrt(problem_.values().elements() / outputs[output].elements() + 1);
    for (size_t i = 0; i < found[output].size(); ++i) {
      double want = expected[output][i];
      double ratio = std::abs(found[output][i] - want) / (allowed * (std::abs(want) + typical));
      if (std::isnan(ratio)) return ratio;
      worst = std::max(worst, ratio);
    }
  }
  return worst;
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

bool Trial::handles_nan_in(const Engine& engine, const Operand& input, int64_t channel) {
  fill(input, channel, input.shape.back());
  Values found = outputs_of(engine);  // First, since the reference for moments reads its result.
  bool same = same_nans(found, reference());
  fill(input);
  return same;
}

Trial::Verdict Trial::check(const Engine& engine) {
  Values found = outputs_of(engine);
  if (double times = excess(found, reference()); !(times <= 1)) {
    return {"its output disagrees with the reference, by " + std::to_string(times) +
                " times the tolerance",
            true};
  }
  // Some engines' clipping turns a NaN into 0. Some read into the groups on either side of their
  // own, and multiply those by zeros.
  const Problem& p = problem_;
  Operand input = p.inputs()[0];
  int64_t channels = input.shape.back(), group = channels / p.groups;
  std::vector<int64_t> poisoned;
  if (p.isolated_groups && (p.forward() || !p.depthwise())) {
    poisoned = {group - 1, channels - group};
  } else if (p.forward() && p.has_activation()) {
    poisoned = {0};
  }
  for (int64_t channel : poisoned) {
    if (!handles_nan_in(engine, input, channel)) return {"it drops or spreads NaN"};
  }
  return {};
}

}  // namespace jcc
