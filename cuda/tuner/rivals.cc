#include "tuner/rivals.h"

#include <algorithm>

namespace jcc {
namespace {

// A kernel is compiled for each saving as long as moving these bytes, 15 us on an H100. In ten
// networks, that is a third of the compiling that all the candidates take, for 0.3% of the step.
constexpr double kBytesWorthAKernel = 45e6;
// A small layer has little to save, but may run many times.
constexpr double kFarAbove = 3;
constexpr double kReachableBandwidth = 0.9;

// In 16 bits, on the fastest card of the architecture. Too high a rate only costs compiling.
double products_per_microsecond(const Device& device) {
  int major = device.actual_architecture / 10;
  return device.multiprocessors * (major == 9 ? 2.9e6 : major == 10 ? 7e6 : 1.3e6);
}

double least_bytes(const Problem& p) {
  double touched = 1, total = 0;  // A stride beyond the window skips some of x.
  for (const Axis& axis : p.axes) touched *= std::min(1.0, double(axis.window) / axis.stride);
  for (const Operand& input : p.inputs()) total += input.bytes() * (input.role == kX ? touched : 1);
  for (const Operand& output : p.outputs()) total += output.bytes();
  return total;
}

double products(const Problem& p) {
  double pass =
      double(p.linear(Op::kFprop).operand(kY).elements()) * p.taps() * p.channels / p.groups;
  return p.op == Op::kBackward && p.writes() ? 2 * pass : pass;
}

}  // namespace

std::vector<Candidate> worth_trying(const Device& device, const Problem& p, double microseconds,
                                    std::vector<Candidate> candidates) {
  double bandwidth = kReachableBandwidth * device.bytes_per_microsecond;
  double floor = std::max(least_bytes(p) / bandwidth,
                          products(p) * (p.item_size() / 2) / products_per_microsecond(device));
  double effort =
      (microseconds - floor) * bandwidth / kBytesWorthAKernel + (microseconds > kFarAbove * floor);
  std::vector<Candidate> rivals;
  for (Candidate& candidate : candidates) {
    if (candidate.tier != Tier::kTimed || candidate.effort > effort) continue;
    effort -= candidate.effort;
    rivals.push_back(std::move(candidate));
  }
  return rivals;
}

}  // namespace jcc
