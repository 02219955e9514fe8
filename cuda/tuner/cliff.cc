#include "tuner/cliff.h"

#include <algorithm>
#include <sstream>

#include "runtime/warning.h"

namespace jcc {
namespace {

constexpr double kFarAbove = 10;
constexpr double kNoticeableMicroseconds = 1000;
constexpr double kNoticeableDirectProducts = 1e8;
// Of one multiprocessor without its tensor cores, on the slowest card.
constexpr double kProductsPerMicrosecond = 64 * 1400;
constexpr double kFloat64Cost = 32;

std::string shape_text(const std::vector<int64_t>& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "(" : ", ") + std::to_string(size);
  return text + ")";
}

std::string layer_text(Problem p) {
  p.taps_major = true;
  std::ostringstream text;
  text << "the " << name(p.op) << " of the " << name(p.dtype) << " layer with x "
       << shape_text(p.operand(kX).shape) << ", w " << shape_text(p.operand(kW).shape) << " and y "
       << shape_text(p.operand(kY).shape);
  return text.str();
}

}  // namespace

void warn_if_slow(const Device& device, const Problem& p, const Choice& choice) {
  if (!p.engine.empty() || p.op == Op::kBackward) return;
  double products = double(p.operand(kY).elements()) * p.taps() * (p.channels / p.groups);
  double floor = std::max((p.bytes(kX) + p.bytes(kW) + p.bytes(kY)) / device.bytes_per_microsecond,
                          products * (p.dtype == Dtype::kFloat64 ? kFloat64Cost : 1) /
                              (device.multiprocessors * kProductsPerMicrosecond));
  bool slow = choice.name == kDirectFamily.name
                  ? products > kNoticeableDirectProducts
                  : choice.microseconds > std::max(kNoticeableMicroseconds, kFarAbove * floor);
  if (!slow) return;
  std::string layer = layer_text(p);
  warn_once(layer, layer + " has only the slow engine " + choice.name +
                       ". explain() lists it. Pass implementation=\"xla\" for this layer, or wrap "
                       "only the rest of the model in accelerate.");
}

}  // namespace jcc
