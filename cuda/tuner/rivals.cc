#include "tuner/rivals.h"

#include <algorithm>

namespace jcc {
namespace {

// A kernel is compiled for each saving as long as moving these bytes, 20 us on an H100. In ten
// networks, that is 40% of the compiling that all the candidates take, for 0.3% of the step.
constexpr double kBytesWorthAKernel = 60e6;
// A small layer has little to save, but may run many times.
constexpr double kFarAbove = 1.25;
constexpr double kReachableBandwidth = 0.9;

// In 16 bits, on the fastest card of the architecture. Too high a rate only costs compiling.
double products_per_microsecond(const Device& device) {
  int major = device.actual_architecture / 10;
  return device.multiprocessors * (major < 9 || major == 12 ? 1.3e6 : major == 9 ? 2.9e6 : 7e6);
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

double effort_left(const Device& device, const Candidate& c) {
  auto done = [&](const KernelSource& kernel) { return is_compiled(kernel, device.architecture); };
  bool ready = c.parts.empty() && !c.kernels.empty() &&
               std::all_of(c.kernels.begin(), c.kernels.end(), done);
  return ready ? 0 : c.effort;
}

}  // namespace

std::vector<Candidate> worth_trying(const Device& device, const Problem& p, double microseconds,
                                    std::vector<Candidate> candidates) {
  double bandwidth = kReachableBandwidth * device.bytes_per_microsecond;
  double floor = std::max(least_bytes(p) / bandwidth,
                          products(p) * (p.item_size() / 2) / products_per_microsecond(device));
  double saving = std::max(0.0, microseconds - floor);  // What fits in L2 can beat the floor.
  double effort = saving * bandwidth / kBytesWorthAKernel + (microseconds > kFarAbove * floor);
  std::vector<Candidate> rivals;
  for (Candidate& candidate : candidates) {
    if (candidate.tier != Tier::kTimed) continue;
    double needed = effort_left(device, candidate);
    if (needed > effort) continue;
    effort -= needed;
    rivals.push_back(std::move(candidate));
  }
  return rivals;
}

}  // namespace jcc
