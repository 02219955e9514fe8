// Which problems the tensor copies can load, and in which tiles.
#include "engines/hopper/config.h"

namespace jcc {
namespace {

constexpr int64_t kMaxStride = 8, kMaxBoxSide = 256;  // The tensor copies' limits.
constexpr int64_t kMaxTaps = 64, kMaxBoxes = 16;

}  // namespace

bool suits_tensor_copies(const Problem& p) {
  if (p.op == Op::kBiasGrad || p.normalises() || p.recomputes() || p.alignment < 16) return false;
  if (p.item_size() != 2 && (p.dtype != Dtype::kFloat32 || !p.tf32 || p.copies > 1)) return false;
  // A product sums over 32 bytes of channels, which must not reach into the next group's.
  int64_t multiple = (p.groups > 1 ? 32 : 16) / p.item_size();
  auto too_wide = [](const Axis& a) {
    return a.stride > kMaxStride || a.reach() + a.pad_low + a.x > 1 << 30;
  };
  return p.channels / p.groups % multiple == 0 && p.features / p.groups % multiple == 0 &&
         p.taps() <= kMaxTaps && std::none_of(p.axes.begin(), p.axes.end(), too_wide);
}

std::optional<Problem> with_axes_joined(Problem p) {
  auto untouched = [](const Axis& a) {
    return a.window == 1 && a.stride == 1 && a.pad_low == 0 && a.x == a.y;
  };
  bool joined = false;
  for (; p.rank > 1 && untouched(p.axes[2]) && p.axes[1].stride == 1; --p.rank, joined = true) {
    const Axis& a = p.axes[1];
    int64_t n = p.axes[2].x;
    p.axes = {
        Axis{}, p.axes[0],
        Axis{a.x * n, a.y * n, a.window, 1, a.window > 1 ? a.dilation * n : 1, a.pad_low * n}};
  }
  if (p.rank == 1 && untouched(p.axes[2]) && p.batch > p.copies) {
    p.axes[2].y = p.axes[2].x *= p.batch / p.copies;
    p.batch = p.copies, joined = true;
  }
  return joined ? std::optional(p) : std::nullopt;
}

bool cut_into_tiles(HopperConfig& c, std::array<int64_t, 3> shape) {
  bool counts = c.problem.sums_bias() && c.dy_is_source();
  c.axes.clear();
  for (int i = 0; i < 3; ++i) c.axes.emplace_back(c.problem.axes[i], c.from_y, shape[i], counts);
  auto too_long = [](const HopperAxis& a) {
    return std::max(a.span * a.source_step, a.tile * a.target_step) > kMaxBoxSide;
  };
  // The feeder has a bit for each 16 pixels of a box.
  return std::none_of(c.axes.begin(), c.axes.end(), too_long) &&
         std::max(c.boxes(), c.phases()) <= kMaxBoxes && !(counts && c.span_pixels() > 32 * 16);
}

}  // namespace jcc
