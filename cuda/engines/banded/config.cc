#include "engines/banded/config.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "engines/sided.h"

namespace jcc {
namespace {

constexpr size_t kTimedConfigs = 8;
constexpr int64_t kProductRows = 16, kMaxUnrolledRows = 64, kMaxWaves = 4;
constexpr int64_t kRegisterFile = 65536, kThreadRegisters = 255, kReservedShared = 1024;
constexpr int64_t kPieceRegisters = 16, kOtherRegisters = 56;
// Clocks of a multiprocessor.
constexpr double kProduct = 2, kMatrixLoad = 1, kPiece = 2.5, kTick = 900, kBlock = 5000;
constexpr double kMemoryRate = 13;  // Bytes a clock.
// A block's channels are this much less than a whole access of memory.
constexpr double kAccessBytes = 12;

int64_t pieces(const BandedConfig& c, int64_t chunks) { return c.rows * chunks * c.channels / 4; }

int64_t registers(const BandedConfig& c) {
  int64_t waiting = ceil_div(pieces(c, c.source_chunks()), c.threads) * (1 + c.loads_saved()) +
                    c.gathers() * ceil_div(pieces(c, kProductRows), c.threads);
  int64_t squares = c.gathers() * c.channels * 32 / c.threads * c.part_taps * c.pairs() * 4;
  return kOtherRegisters + kPieceRegisters * waiting + squares + c.rows * (c.writes() ? 6 : 2);
}

double multiplying_clocks(const BandedConfig& c) {
  double chunks = c.halo() + 1, jobs = c.writes() + c.gathers();
  double products = c.rows * c.part_taps * (c.writes() * chunks / 2 + c.gathers() * c.pairs());
  double loads = (c.rows + c.part_taps - 1) * 2 * chunks * jobs +
                 c.writes() * (c.part_taps * chunks + 4 * c.rows);
  return c.channels * std::max(products * kProduct, loads * kMatrixLoad);
}

std::optional<BandedConfig> sides_of(const Problem& p) {
  auto plain = [](const Axis& a) {
    return a.stride == 1 && (a.dilation == 1 || a.window == 1) && a.pad_low < a.window &&
           a.pad_high() < a.window;
  };
  bool takes_steps =
      !p.has_input_operands() && !p.steps_to_dx() && !p.recomputes() && !p.has(kMoments);
  if (!p.offers("banded") || !p.taps_major || p.item_size() != 2 || p.alignment != 16 ||
      p.op == Op::kBiasGrad || p.normalises() || p.transposed || p.copies > 1 || !takes_steps ||
      !p.depthwise() || p.features != p.channels || p.channels % 8 || p.rank > 2 ||
      !plain(p.axes[1]) || !plain(p.axes[2])) {
    return std::nullopt;
  }
  // Only the source has a prologue.
  bool transposed = p.op == Op::kWgrad ? p.prologue_of == kY : p.op != Op::kFprop;
  auto side = [&](const Axis& a) {
    return transposed ? BandedConfig::Side{a.y, a.x, a.window, a.window - 1 - a.pad_low}
                      : BandedConfig::Side{a.x, a.y, a.window, a.pad_low};
  };
  BandedConfig c{p, transposed, p.batch, side(p.axes[1]), side(p.axes[2])};
  if (p.rank == 1) c.h.source = c.h.target = p.batch, c.batch = 1;
  return c;
}

// Of all the ways to cut the rows and, for a wgrad, the window.
std::optional<BandedConfig> best_cut(BandedConfig c, int64_t multiprocessors, int64_t shared) {
  std::optional<BandedConfig> best;
  for (int64_t parts = 1; parts <= (c.problem.op == Op::kWgrad ? c.h.window : 1); ++parts) {
    c.part_taps = ceil_div(c.h.window, parts);
    for (c.tiles = 1; c.tiles <= std::min(kProductRows, ceil_div(c.w.target, 8)); ++c.tiles) {
      for (c.segments = 1; c.segments * c.tiles <= kProductRows; ++c.segments) {
        c.fit_to(multiprocessors, shared);
        if (c.workers && (!best || c.clocks < best->clocks)) best = c;
      }
    }
  }
  return best;
}

}  // namespace

int64_t BandedConfig::shared_bytes() const {
  auto row = [&](int64_t chunks, int64_t item) { return channels * chunks * 8 * item + 128; };
  int64_t bands = channels * h.window * (8 * halo() + 16) * 4;
  int64_t planes = (rows + part_taps - 1) * row(source_chunks(), 2) +
                   gathers() * rows * row(kProductRows, 2) +
                   writes() * (rows * row(kProductRows, 4) + bands);
  return std::max(planes, gathers() * threads * std::max<int64_t>(32, 16 * pairs()));
}

void BandedConfig::fit_to(int64_t multiprocessors, int64_t shared) {
  int64_t needed = registers(*this);
  resident = std::min((shared + kReservedShared) / (shared_bytes() + kReservedShared),
                      kRegisterFile / (threads * needed));
  workers = 0, clocks = INFINITY;
  if (!resident || needed > kThreadRegisters || part_taps > kMaxUnrolledRows) return;

  double on_target = (writes() + gathers()) * tiles * segments;
  double moved = pieces(*this, source_chunks() * (1 + loads_saved()) + on_target);
  double busy = multiplying_clocks(*this) + moved * kPiece;
  double bytes = moved * 64 * (1 + kAccessBytes / (2 * channels));
  double tick = std::max({busy + kTick / resident, bytes / kMemoryRate / parts()});
  double lead = ceil_div(part_taps - 1, rows) * kTick / resident +
                (part_taps - 1.0) / rows * pieces(*this, source_chunks()) * 64 / kMemoryRate;

  int64_t group_steps = ceil_div(h.target, rows);
  int64_t steps = ceil_div(batch * ceil_div(w.target, 8 * tiles), segments) * group_steps;
  int64_t room = gathers() ? problem.workspace / (partial_width(problem) * sizeof(float)) : steps;
  for (int64_t waves = 1; waves <= kMaxWaves; ++waves) {
    int64_t filling = std::max<int64_t>(1, waves * resident * multiprocessors / variants());
    int64_t count = std::min({filling, steps, room});
    if (!count) return;
    int64_t each = ceil_div(steps, count);
    double runs = std::min<double>(each, 1 + (each - 1.0) / group_steps);
    double total = ceil_div(count * variants(), multiprocessors) *
                   (kBlock / resident + runs * lead + each * tick);
    if (total < clocks) clocks = total, workers = ceil_div(steps, each);
  }
}

std::string BandedConfig::name() const {
  using std::to_string;
  return "banded:c" + to_string(channels) + "_" + to_string(rows) + "x" + to_string(tiles) + "x" +
         to_string(segments) + "_t" + to_string(part_taps) + "_w" + to_string(threads / 32);
}

KernelSource BandedConfig::source() const {
  return source_with_steps("banded.cu", problem)
      .define("PTX_TYPE", problem.dtype == Dtype::kBfloat16 ? "\"bf16\"" : "\"f16\"")
      .constants({
          {"BATCH", batch},
          {"SAMPLE_PIXELS", batch * h.target * w.target / problem.batch},
          {"CHANNELS", problem.channels},
          {"H_SOURCE", h.source},
          {"H_TARGET", h.target},
          {"H_WINDOW", h.window},
          {"H_PAD", h.pad},
          {"W_SOURCE", w.source},
          {"W_TARGET", w.target},
          {"W_WINDOW", w.window},
          {"W_PAD", w.pad},
          {"BLOCK_CHANNELS", channels},
          {"THREADS", threads},
          {"MIN_BLOCKS", resident},
          {"ROWS", rows},
          {"TILES", tiles},
          {"SEGMENTS", segments},
          {"PART_TAPS", part_taps},
          {"TRANSPOSED", transposed},
          {"WRITES", writes()},
          {"GATHERS", gathers()},
          {"LOADS_SAVED", loads_saved()},
          {"SUMS_BIAS", problem.sums_bias()},
      });
}

std::vector<BandedConfig> banded_configs(const Problem& problem, int64_t multiprocessors,
                                         int64_t shared_bytes) {
  std::optional<BandedConfig> c = sides_of(problem);
  if (!c) return {};
  std::vector<BandedConfig> all;
  for (auto [channels, threads] : {std::pair(8, 256), {16, 256}, {16, 512}, {32, 256}, {32, 512}}) {
    c->channels = channels, c->threads = threads;
    int64_t before = 0;
    for (int64_t most : {8, 4, 2}) {
      c->rows = ceil_div(c->h.target, ceil_div(c->h.target, most));
      if (std::exchange(before, c->rows) == c->rows) continue;
      if (auto best = best_cut(*c, multiprocessors, shared_bytes)) all.push_back(*best);
    }
  }
  std::stable_sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.clocks < b.clocks; });
  all.resize(std::min(all.size(), kTimedConfigs), *c);
  return all;
}

}  // namespace jcc
