#include "engines/stencil/config.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

namespace jcc {
namespace {

constexpr int64_t kMaxThin = 4;
constexpr size_t kTimedConfigs = 8;
constexpr int kBlockThreads = 128;
constexpr double kMaxRegisters = 220;
// These bound the unrolled code, and so the time to compile it.
constexpr int64_t kMaxSpan = 160;
constexpr double kMaxProducts = 1800;
// Threads that fill a large GPU.
constexpr double kFullGrid = 50000;

double words(const StencilConfig& c, int64_t vector) {
  int64_t piece = std::min(vector & -vector, 16 / c.problem.item_size());
  return vector / piece * ceil_div(piece * c.problem.item_size(), 4);
}

double load_instructions(const StencilConfig& c, int64_t vector) {
  return vector / std::min(vector & -vector, 16 / c.problem.item_size());
}

int64_t source_vector(const StencilConfig& c) { return c.transposed ? c.y_vector : c.x_vector; }
int64_t target_vector(const StencilConfig& c) { return c.transposed ? c.x_vector : c.y_vector; }
bool is_backward(const StencilConfig& c) { return c.problem.op == Op::kBackward; }

int source_tensors(const StencilConfig& c) {
  return is_backward(c) && c.problem.has_activation() && !c.problem.recompute ? 2 : 1;
}

double products_per_pass(const StencilConfig& c) {
  return (c.rolled ? 1 : c.axes[1].meetings()) * c.axes[2].meetings() * c.pairs() *
         (c.writes() + c.gathers());
}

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
           0.25 * std::abs(std::log2(threads / kBlockThreads));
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
    if ((axis.tiles() * axis.tile * axis.step + axis.window * axis.dilation + std::abs(axis.pad)) >>
        31) {
      return false;
    }
  }
  if (c.rolled && (h.tile > 1 || h.window == 1)) return false;
  if (w.span() > kMaxSpan || (!c.rolled && h.span() > kMaxSpan / 4) || c.tiles() >> 31)
    return false;
  if (c.ahead > 0 && (c.rolled || h.span() <= c.ahead)) return false;
  if (is_backward(c)) {
    if (c.problem.recompute && w.spacing != w.dilation) return false;
    if (c.passes() > 1 || (c.reduces() && c.vectors() > c.lanes)) return false;
    if (c.problem.bias_grad &&
        std::min({d.counting_tap(), h.counting_tap(), w.counting_tap()}) < 0) {
      return false;
    }
  }
  return products_per_pass(c) <= kMaxProducts && c.registers() <= kMaxRegisters;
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
  // wgrad may read either side with the halo, and the thin one costs less.
  c.transposed = p.op == Op::kWgrad ? c.y_thin : p.op != Op::kFprop;
  choose_block(c);
  return c;
}

// The estimate is rough, so configurations unlike those before them are moved up.
std::vector<StencilConfig> varied_best(std::vector<StencilConfig> all, size_t count) {
  std::vector<StencilConfig> chosen;
  auto penalised = [&](const StencilConfig& c) {
    double cost = c.cost();
    for (const StencilConfig& other : chosen) {
      if (int(other.registers() / 40) == int(c.registers() / 40)) cost *= 1.05;
      if (other.pairs() != c.pairs() || other.rolled != c.rolled) continue;
      cost *= 1.04 * (other.axes[1].tile == c.axes[1].tile ? 1.02 : 1) *
              (other.axes[2].tile == c.axes[2].tile ? 1.02 : 1);
    }
    return cost;
  };
  while (!all.empty() && chosen.size() < count) {
    auto best = std::min_element(all.begin(), all.end(),
                                 [&](auto& a, auto& b) { return penalised(a) < penalised(b); });
    chosen.push_back(*best);
    all.erase(best);
  }
  return chosen;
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

int64_t StencilConfig::partial_width() const {
  if (!gathers()) return 0;
  return problem.operand(kW).elements() + (problem.bias_grad ? problem.features : 0);
}

double StencilConfig::registers() const {
  const auto& [d, h, w] = axes;
  bool streams = gathers() || (passes() == 1 && !(reduces() && vectors() > lanes));
  double open_rows =
      std::min(h.tile, ceil_div((h.window - 1) * h.dilation + 1, h.spacing * h.step));
  double weights = (rolled ? 1 : h.window) * w.window * pairs();
  double row = w.tile * target_vector(*this);
  double count =
      24 + (ahead + 1) * w.loads() * words(*this, source_vector(*this)) * source_tensors(*this);
  if (problem.item_size() == 2) count += 0.5 * w.loads() * source_vector(*this);
  if (writes()) count += weights + (streams ? open_rows : h.tile) * row;
  if (gathers()) count += weights + open_rows * row;
  if (problem.recompute) count += 2 * w.window * target_vector(*this);
  return count;
}

// In issue slots for the whole problem, beside the time that the bytes take at about 100 a slot.
double StencilConfig::cost() const {
  const auto& [d, h, w] = axes;
  double convert = problem.item_size() == 2;
  auto fetch = [&](int64_t vector) {
    return load_instructions(*this, vector) * 2.5 + words(*this, vector) * 0.5 + convert * vector;
  };
  double members = h.tile * w.tile, sources = (rolled ? 1 : h.loads()) * w.loads();
  double activation = problem.has_activation() ? 6 : 0;
  double pass =
      12 + products_per_pass(*this) + sources * source_tensors(*this) * fetch(source_vector(*this));
  if (is_backward(*this)) {
    pass += sources * source_vector(*this) * (activation + (problem.recompute ? w.window : 0));
  }
  if (gathers()) pass += members * fetch(target_vector(*this)) + 25;
  if (writes() && passes() > 1) pass += (rolled ? 1 : h.window) * w.window * fetch(pairs());
  double tile = 25 + pass * passes() / (d.upsample * (rolled ? h.upsample : 1));
  if (reduces()) {
    tile += members * target_vector(*this) * 4 + h.tile * (10 + activation + 2 * std::log2(lanes));
  } else if (writes()) {
    tile += members * (3 + target_vector(*this) * (is_backward(*this) ? 0.5 : activation + 0.5));
  }
  double lanes_run = ceil_div(vectors(), lanes) * lanes;
  double compute = tile * tiles() * lanes_run;
  double memory = 10.0 * (problem.bytes(kX) + problem.bytes(kY)) * (is_backward(*this) ? 2 : 1);

  // Memory goes at full speed only with some 128 bytes in flight for each of 512 threads.
  double resident = std::min(65536 / registers(), 1536.0);
  double in_flight = resident * (ahead + 1) * w.loads() * source_tensors(*this) *
                     source_vector(*this) * problem.item_size();
  memory *= 1 + 12000 / in_flight + 0.03 * sources / members;
  compute *= 1 + 80 / resident + std::max(0.0, pass - 1200) / 6000;
  double threads = double(tiles()) * lanes_run * (gathers() ? passes() : 1);
  // Neighbouring threads share a row's halo through L1, so tall tiles do better than wide ones.
  double shape = h.tile > 1 && h.window > 1 ? 1 + 0.02 * std::min<int64_t>(w.tile, 6) : 1.08;
  return std::hypot(compute, memory) * shape * std::max(1.0, kFullGrid / threads);
}

std::string StencilConfig::name() const {
  int64_t vector = x_thin ? y_vector : x_vector;
  return std::string("stencil:v") + std::to_string(vector) + "_" +
         (rolled ? "r" : std::to_string(axes[1].tile)) + "x" + std::to_string(axes[2].tile) + "_a" +
         std::to_string(ahead);
}

KernelSource StencilConfig::source() const {
  KernelSource text("stencil.cu", problem.dtype, problem.activation);
  for (int i = 0; i < 3; ++i) {
    const StencilAxis& a = axes[i];
    const std::pair<const char*, int64_t> fields[] = {
        {"SOURCE", a.source},     {"TARGET", a.target},     {"WINDOW", a.window}, {"STEP", a.step},
        {"UPSAMPLE", a.upsample}, {"DILATION", a.dilation}, {"PAD", a.pad},       {"TILE", a.tile},
        {"SPACING", a.spacing},   {"UNIT", a.unit}};
    for (auto [field, value] : fields) text.constant("DHW"[i] + std::string("_") + field, value);
  }
  int64_t counting_tap =
      problem.bias_grad ? axes[1].counting_tap() * axes[2].window + axes[2].counting_tap() : -1;
  // Room for more registers than estimated, since a spill costs more than a lost block.
  int64_t warp_threads = ceil_div(threads(), 32) * 32;
  int64_t min_blocks = std::clamp<int64_t>(65536 / (warp_threads * (1.1 * registers() + 12)), 1, 8);
  return text.constant("BATCH", problem.batch)
      .constant("CHANNELS", problem.channels)
      .constant("FEATURES", problem.features)
      .constant("TRANSPOSED", transposed)
      .constant("X_THIN", x_thin)
      .constant("Y_THIN", y_thin)
      .constant("X_VECTOR", x_vector)
      .constant("Y_VECTOR", y_vector)
      .constant("LANES", lanes)
      .constant("SLOTS", slots)
      .constant("ROLLED", rolled)
      .constant("AHEAD", ahead)
      .constant("MIN_BLOCKS", min_blocks)
      .constant("WRITES", writes())
      .constant("GATHERS", gathers())
      .constant("HAS_BIAS", problem.bias)
      .constant("KEEPS_PREACTIVATION", problem.keep_preactivation)
      .constant("RECOMPUTES", problem.recompute)
      .constant("COUNTING_TAP", counting_tap);
}

std::vector<StencilConfig> stencil_configs(const Problem& p) {
  if (!p.kernels || !p.taps_major || p.dtype == Dtype::kFloat64 || p.op == Op::kBiasGrad ||
      p.transposed || p.copies > 1 || (p.recompute && !can_recompute(p))) {
    return {};
  }
  std::vector<StencilConfig> all;
  for (int64_t vector = 16 / p.item_size(); vector >= 1; vector /= 2) {
    std::optional<StencilConfig> c = channel_layout(p, vector);
    if (!c) continue;
    c->axes[0] = {p.axes[0], c->transposed, 1};
    for (int64_t rows : {0, 1, 2, 3, 4, 6, 7, 8, 14}) {
      c->rolled = rows == 0;
      c->axes[1] = {p.axes[1], c->transposed, std::max<int64_t>(rows, 1)};
      for (int64_t columns : {1, 2, 3, 4, 6, 7, 8, 14, 16, 28, 32}) {
        c->axes[2] = {p.axes[2], c->transposed, columns};
        for (c->ahead = 0; c->ahead <= 2; ++c->ahead) {
          if (feasible(*c)) all.push_back(*c);
        }
      }
    }
  }
  return varied_best(std::move(all), kTimedConfigs);
}

}  // namespace jcc
