#include "engines/direct/engine.h"

namespace jcc {

DirectEngine::DirectEngine(Device& device, const Problem& p)
    : shape_{int(p.op),       p.taps_major,  int(p.batch), int(p.channels),
             int(p.features), int(p.groups), int(p.copies)},
      result_(p.result()),
      outputs_(p.operand(result_).elements()),
      terms_(terms(p)),
      kernel_(Module::shared(device, KernelSource("direct.cu", p.dtype, p.activation))
                  .kernel("direct")) {
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = p.axes[i];
    shape_.x[i] = axis.x;
    shape_.y[i] = axis.y;
    shape_.window[i] = axis.window;
    shape_.stride[i] = axis.stride;
    shape_.dilation[i] = axis.dilation;
    shape_.pad_low[i] = axis.pad_low;
  }
}

int64_t DirectEngine::terms(const Problem& p) {
  if (p.op == Op::kWgrad) return p.operand(kY).elements() / p.features / p.copies;
  return p.taps() * (p.op == Op::kFprop ? p.channels : p.features) / p.groups;
}

void DirectEngine::run(CUstream stream, const Buffers& buffers) const {
  run_samples(stream, buffers, outputs_);
}

void DirectEngine::run_samples(CUstream stream, const Buffers& b, int64_t samples) const {
  int threads = terms_ > 16384 ? 1024 : 32;
  kernel_.launch(stream, std::min<int64_t>(samples, 1 << 20), threads, shape_, b[kX], b[kW], b[kY],
                 b[kBias], b[result_], b[kZ], outputs_, samples, terms_);
}

namespace {

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (!problem.kernels || problem.op == Op::kBackward) return {};
  return {{"direct", Tier::kLastResort,
           [&device, problem] { return std::make_unique<DirectEngine>(device, problem); }}};
}

}  // namespace

const Family kDirectFamily = {"direct", candidates, nullptr};

}  // namespace jcc
