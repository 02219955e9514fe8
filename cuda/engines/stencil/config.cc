#include "engines/stencil/config.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "steps/source.h"

namespace jcc {
namespace {

constexpr int64_t kMaxThin = 4;
constexpr size_t kTimedConfigs = 8, kTimedBesideBanded = 2;
constexpr int kBlockThreads = 128;
constexpr double kMaxRegisters = 220;
// These bound the unrolled code, and so the time to compile it.
constexpr int64_t kMaxSpan = 160;
constexpr double kMaxProducts = 1800;
// Longer rows of the window are tried in segments too.
constexpr int64_t kLongRow = 32;
// Of a block with twice or half the threads, beside the share of its warps that idles.
constexpr double kSizePenalty = 0.25;

// Lanes are the threads of a block that lie side by side in the channels.
void choose_block(StencilConfig& c) {
  int64_t vectors = c.vectors();
  if (c.reduces()) {
    for (c.lanes = 1; c.lanes < std::min<int64_t>(vectors, 32);) c.lanes *= 2;
  } else {
    c.lanes = ceil_div(vectors, vectors <= kBlockThreads ? 1 : ceil_div(vectors, 64));
  }
  auto badness = [&](int64_t slots) {
    double threads = c.lanes * slots;
    return ceil_div(threads, 32) * 32 / threads +
           kSizePenalty * std::abs(std::log2(threads / kBlockThreads));
  };
  c.slots = 1;
  for (int64_t slots = 2; c.lanes * slots <= 2 * kBlockThreads; ++slots) {
    if (badness(slots) < badness(c.slots)) c.slots = slots;
  }
}

bool feasible(const StencilConfig& c) {
  const auto& [d, h, w] = c.axes;
  for (const StencilAxis& axis : c.axes) {
    if (axis.tile > 1 && (axis.tile % axis.upsample || axis.tile >= 2 * axis.target)) return false;
    // Positions are 32-bit, a tile's overhang included.
    int64_t reach = axis.window * (&axis == &w ? c.segments() : 1) * axis.dilation;
    if ((axis.tiles() * axis.tile * axis.step + reach + std::abs(axis.pad)) >> 31) return false;
  }
  if (c.rolled && (h.tile > 1 || h.window == 1)) return false;
  if (c.segments() > 1) {
    if (!c.rolled && h.window > 1) return false;
    // Each segment must fall on the source's grid as the first does.
    if (w.tile % w.upsample == 0 && w.window * w.dilation % w.upsample) return false;
  }
  if (w.span() > kMaxSpan || (!c.rolled && h.span() > kMaxSpan / 4) || c.tiles() >> 31)
    return false;
  if (c.ahead > 0 && (c.rolled || h.span() <= c.ahead)) return false;
  if (c.problem.has(kMoments) && (c.reduces() || c.problem.moments != Extent::kChannel))
    return false;
  if (c.backward()) {
    if (c.problem.recomputes() && w.spacing != w.dilation) return false;
    if (c.passes() > 1 || (c.reduces() && c.vectors() > c.lanes)) return false;
    if (c.problem.sums_bias() &&
        std::min({d.counting_tap(), h.counting_tap(), w.counting_tap()}) < 0) {
      return false;
    }
  }
  return c.products_per_pass() <= kMaxProducts && c.registers() <= kMaxRegisters;
}

// The kernel recomputes along one unstrided row only.
bool can_recompute(const Problem& p) {
  return p.depthwise() && p.channels == p.features && p.rank == 1 && p.axes[2].stride == 1;
}

std::optional<StencilConfig> channel_layout(const Problem& p, int64_t vector) {
  StencilConfig c{p};
  if (p.depthwise() && (p.groups > 1 || p.features <= kMaxThin)) {
    if (p.channels % vector) return std::nullopt;
    c.x_vector = vector;
    c.y_vector = vector * (p.features / p.channels);
  } else if (p.groups == 1 && std::min(p.channels, p.features) <= kMaxThin) {
    c.x_thin = p.channels <= p.features;
    c.y_thin = !c.x_thin;
    if (std::max(p.channels, p.features) % vector) return std::nullopt;
    c.x_vector = c.x_thin ? p.channels : vector;
    c.y_vector = c.y_thin ? p.features : vector;
  } else {
    return std::nullopt;
  }
  if (p.steps_to_dx()) return std::nullopt;
  // wgrad may read either side with the halo, and the thin one costs less.
  c.transposed = p.op == Op::kWgrad ? c.y_thin : p.op != Op::kFprop;
  if (!p.prologue.empty()) c.transposed = p.prologue_of == kY;  // Only the source has a prologue.
  choose_block(c);
  return c;
}

void add_configs(const Problem& p, int64_t segment, std::vector<StencilConfig>& all) {
  for (int64_t vector = 16 / p.item_size(); vector >= 1; vector /= 2) {
    std::optional<StencilConfig> c = channel_layout(p, vector);
    if (!c) continue;
    c->axes[0] = {p.axes[0], c->transposed, 1};
    for (int64_t rows : {0, 1, 2, 3, 4, 6, 7, 8, 14}) {
      c->rolled = rows == 0;
      c->axes[1] = {p.axes[1], c->transposed, std::max<int64_t>(rows, 1)};
      for (int64_t columns : {1, 2, 3, 4, 6, 7, 8, 14, 16, 28, 32}) {
        c->axes[2] = {p.axes[2], c->transposed, columns};
        c->axes[2].window = segment;
        for (c->ahead = 0; c->ahead <= 2; ++c->ahead) {
          if (feasible(*c)) all.push_back(*c);
        }
      }
    }
  }
}

}  // namespace

StencilAxis::StencilAxis(const Axis& a, bool transposed, int64_t tile)
    : source(transposed ? a.y : a.x),
      target(transposed ? a.x : a.y),
      window(a.window),
      step(transposed ? 1 : a.stride),
      upsample(transposed ? a.stride : 1),
      dilation(a.window > 1 ? a.dilation : 1),
      pad(transposed ? a.reach() - 1 - a.pad_low : a.pad_low),
      tile(tile),
      // Members a dilation apart share their source values as neighbours otherwise would.
      spacing(a.stride == 1 && tile > 1 ? dilation : 1),
      unit(tile > 1 ? std::gcd(spacing * step, dilation) : dilation) {}

double StencilAxis::loads() const {
  return std::min(span(), tile * window) / double(tile % upsample ? 1 : upsample);
}

double StencilAxis::meetings() const {
  return tile * window / double(tile % upsample ? 1 : upsample);
}

int64_t StencilAxis::counting_tap() const {
  for (int64_t tap = 0; tap < window; ++tap) {
    int64_t first = pad - tap * dilation;
    if (first >= 0 && first + (source - 1) * upsample < target) return tap;
  }
  return -1;
}

int64_t StencilConfig::vectors() const {
  return x_thin ? problem.features / y_vector : problem.channels / x_vector;
}

int64_t StencilConfig::tiles() const {
  return problem.batch * axes[0].tiles() * axes[1].tiles() * axes[2].tiles();
}

int64_t StencilConfig::variants() const {
  return (reduces() ? 1 : ceil_div(vectors(), lanes)) * (gathers() ? passes() : 1);
}

double StencilConfig::products_per_pass() const {
  return (rolled ? 1 : axes[1].meetings()) * axes[2].meetings() * pairs() * (writes() + gathers());
}

std::string StencilConfig::name() const {
  int64_t vector = x_thin ? y_vector : x_vector;
  return std::string("stencil:v") + std::to_string(vector) + "_" +
         (rolled ? "r" : std::to_string(axes[1].tile)) + "x" + std::to_string(axes[2].tile) + "_a" +
         std::to_string(ahead) + (segments() > 1 ? "_s" + std::to_string(axes[2].window) : "");
}

KernelSource StencilConfig::source() const {
  KernelSource text = source_with_steps("stencil.cu", problem);
  for (int i = 0; i < 3; ++i) {
    const StencilAxis& a = axes[i];
    const std::pair<const char*, int64_t> fields[] = {
        {"SOURCE", a.source},     {"TARGET", a.target},     {"WINDOW", a.window}, {"STEP", a.step},
        {"UPSAMPLE", a.upsample}, {"DILATION", a.dilation}, {"PAD", a.pad},       {"TILE", a.tile},
        {"SPACING", a.spacing},   {"UNIT", a.unit}};
    for (auto [field, value] : fields) text.constant("DHW"[i] + std::string("_") + field, value);
  }
  int64_t counting_tap =
      problem.sums_bias() ? axes[1].counting_tap() * axes[2].window + axes[2].counting_tap() : -1;
  return text.constant("BATCH", problem.batch)
      .constant("CHANNELS", problem.channels)
      .constant("FEATURES", problem.features)
      .constant("ROW_TAPS", problem.axes[2].window)
      .constant("TRANSPOSED", transposed)
      .constant("X_THIN", x_thin)
      .constant("Y_THIN", y_thin)
      .constant("X_VECTOR", x_vector)
      .constant("Y_VECTOR", y_vector)
      .constant("LANES", lanes)
      .constant("SLOTS", slots)
      .constant("ROLLED", rolled)
      .constant("AHEAD", ahead)
      .constant("MIN_BLOCKS", min_blocks())
      .constant("WRITES", writes())
      .constant("GATHERS", gathers())
      .constant("HAS_BIAS", problem.starts_from_bias())
      .constant("LOADS_SAVED", source_tensors() == 2)
      .constant("MOMENTS", problem.has(kMoments))
      .constant("RECOMPUTES", problem.recomputes())
      .constant("COUNTING_TAP", counting_tap);
}

std::vector<StencilConfig> stencil_configs(const Problem& p) {
  if (!p.offers("stencil") || !p.taps_major || p.dtype == Dtype::kFloat64 ||
      p.op == Op::kBiasGrad || p.normalises() || p.has_input_operands() || p.transposed ||
      p.copies > 1 || (p.recomputes() && !can_recompute(p))) {
    return {};
  }
  std::vector<StencilConfig> all;
  int64_t row = p.axes[2].window;
  add_configs(p, row, all);
  if (all.empty() || row > kLongRow) {
    for (int64_t segment : {2, 4, 8, 12, 16, 20, 32}) {
      if (segment < row) add_configs(p, segment, all);
    }
  }
  return varied_best(std::move(all),
                     p.families[0] == "banded" ? kTimedBesideBanded : kTimedConfigs);
}

}  // namespace jcc
