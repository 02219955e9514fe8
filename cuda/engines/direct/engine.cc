#include "engines/direct/engine.h"

#include <algorithm>

#include "steps/source.h"

namespace jcc {
namespace {

constexpr int64_t kMinSamples = 64;
constexpr int64_t kSampledTerms = int64_t{1} << 27;

}  // namespace

DirectEngine::Shape::Shape(const Problem& p)
    : op(int(p.op)),
      taps_major(p.taps_major),
      prologue_of_y(!p.prologue.empty() && p.prologue_of == kY),
      batch(p.batch),
      channels(p.channels),
      features(p.features),
      groups(p.groups),
      copies(p.copies),
      sample_pixels(p.sample_pixels()) {
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = p.axes[i];
    x[i] = axis.x, y[i] = axis.y, window[i] = axis.window;
    stride[i] = axis.stride, dilation[i] = axis.dilation, pad_low[i] = axis.pad_low;
  }
}

KernelSource DirectEngine::source(const Problem& p) {
  return source_with_steps("direct.cu", p).define("OUTPUT", name(p.type(p.result())));
}

DirectEngine::DirectEngine(Device& device, const Problem& p, bool sampled)
    : shape_(p),
      terms_(terms(p)),
      most_(sampled ? samples(p) : INT64_MAX),
      kernel_(Module::shared(device, source(p)).kernel("direct")) {
  for (Role role : {p.result(), kGated}) {
    if (p.has(role)) results_.push_back(p.operand(role));
  }
}

int64_t DirectEngine::terms(const Problem& p) {
  if (p.op == Op::kWgrad) return p.operand(kY).elements() / p.features / p.copies;
  return p.taps() * (p.op == Op::kFprop ? p.channels : p.features) / p.groups;
}

int64_t DirectEngine::samples(const Problem& p) {
  return std::clamp(kSampledTerms / terms(p), kMinSamples, kMaxSamples);
}

void DirectEngine::run(CUstream stream, const Buffers& b) const {
  int threads = terms_ > 16384 ? 1024 : 32;
  for (const Operand& result : results_) {
    int64_t samples = std::min(most_, result.elements());
    int64_t gate_width = result.role == kGated ? result.shape.back() : 0;
    kernel_.launch(stream, std::min<int64_t>(samples, 1 << 20), threads, shape_, b[kX], b[kW],
                   b[kY], addresses_from(kOperand, b), b[result.role], b[kSaved], result.elements(),
                   samples, terms_, gate_width);
  }
}

namespace {

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (problem.op == Op::kBackward) return {};
  return {{"direct", Tier::kLastResort,
           [&device, problem] { return std::make_unique<DirectEngine>(device, problem); }}};
}

}  // namespace

const Family kDirectFamily = {"direct", candidates, nullptr, false, true};

}  // namespace jcc
