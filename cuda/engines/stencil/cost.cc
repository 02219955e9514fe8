// The estimates that rank the configurations of stencil.cu.
#include <algorithm>
#include <cmath>

#include "engines/stencil/config.h"

namespace jcc {
namespace {

// Of a multiprocessor, on every architecture since Ampere.
constexpr double kRegisterFile = 65536, kResidentThreads = 1536;
constexpr int64_t kMaxResidentBlocks = 8;

constexpr double kAddressRegisters = 24;
constexpr double kUnpackedShare = 0.5;  // Of a row of 16-bit values, at any one time.
// Room beyond the estimate, since a spill costs more than a lost block.
constexpr double kRegisterMargin = 1.1, kSpareRegisters = 12;

// Issue slots.
constexpr double kLoad = 2.5, kLoadedWord = 0.5, kStore = 3, kStoredValue = 0.5;
constexpr double kActivation = 6, kSummedValue = 3;
constexpr double kPassSetUp = 12, kGatherSetUp = 25, kTileSetUp = 25;
constexpr double kReducedValue = 4, kReducedRow = 10, kShuffle = 2;
constexpr double kSlotsPerByte = 10;

// Memory runs at half speed with this many bytes in flight on a multiprocessor, and arithmetic
// with this many threads.
constexpr double kHalfSpeedBytes = 12000, kHalfSpeedThreads = 80;
constexpr double kHaloPenalty = 0.03;  // For each source position of each member.
// A pass longer than the first outgrows the instruction cache; the second more halve its speed.
constexpr double kCachedSlots = 1200, kHalfSpeedSlots = 6000;
// Neighbouring threads share a row's halo through L1, so tall tiles do better than wide ones.
constexpr double kColumnPenalty = 0.02, kFlatPenalty = 1.08;
constexpr int64_t kMaxPenalisedColumns = 6;
constexpr double kFullGrid = 50000;  // Threads that fill a large GPU.

// The estimate is rough, so each likeness to a configuration already chosen moves one down.
constexpr double kRegisterBand = 40;
constexpr double kSameBand = 1.05, kSameChannels = 1.04, kSameSide = 1.02;

int64_t piece(const StencilConfig& c, int64_t vector) {
  return std::min(vector & -vector, 16 / c.problem.item_size());
}

double words(const StencilConfig& c, int64_t vector) {
  return vector / piece(c, vector) * ceil_div(piece(c, vector) * c.problem.item_size(), 4);
}

double fetch(const StencilConfig& c, int64_t vector) {
  bool converts = c.problem.item_size() == 2;
  return vector / piece(c, vector) * kLoad + words(c, vector) * kLoadedWord + converts * vector;
}

// As tensors of the data's dtype.
double full_operands(const StencilConfig& c) {
  return double(c.problem.full_operand_bytes()) / c.problem.item_size();
}

double activation_slots(const StencilConfig& c) {
  return c.problem.has_activation() ? kActivation : 0;
}

double sources_of_pass(const StencilConfig& c) {
  return (c.rolled ? 1 : c.axes[1].loads()) * c.axes[2].loads();
}

double pass_slots(const StencilConfig& c) {
  const auto& [d, h, w] = c.axes;
  double sources = sources_of_pass(c);
  double slots = kPassSetUp + c.products_per_pass() +
                 sources * c.source_tensors() * fetch(c, c.source_vector());
  double on_load = c.problem.prologue.size() * kActivation;
  if (c.backward()) on_load = activation_slots(c) + (c.problem.recomputes() ? w.window : 0);
  slots += sources * c.source_vector() * on_load;
  if (c.gathers()) slots += h.tile * w.tile * fetch(c, c.target_vector()) + kGatherSetUp;
  if (c.writes() && c.passes() > 1)
    slots += (c.rolled ? 1 : h.window) * w.window * fetch(c, c.pairs());
  return slots;
}

double writing_slots(const StencilConfig& c) {
  if (!c.writes()) return 0;
  double members = c.axes[1].tile * c.axes[2].tile;
  if (c.reduces()) {
    return members * c.target_vector() * kReducedValue +
           c.axes[1].tile * (kReducedRow + activation_slots(c) + kShuffle * std::log2(c.lanes));
  }
  double value = kStoredValue + (c.backward() ? 0 : activation_slots(c)) +
                 c.problem.has(kMoments) * kSummedValue;
  return members *
         (kStore + c.target_vector() * value + full_operands(c) * fetch(c, c.target_vector()));
}

}  // namespace

double StencilConfig::registers() const {
  const auto& [d, h, w] = axes;
  bool streams = gathers() || (passes() == 1 && !(reduces() && vectors() > lanes));
  double open_rows =
      std::min(h.tile, ceil_div((h.window - 1) * h.dilation + 1, h.spacing * h.step));
  double weights = (rolled ? 1 : h.window) * w.window * pairs();
  double row = w.tile * target_vector();
  double count = kAddressRegisters +
                 (ahead + 1) * w.loads() * words(*this, source_vector()) * source_tensors();
  if (problem.item_size() == 2) count += kUnpackedShare * w.loads() * source_vector();
  if (writes()) count += weights + (streams ? open_rows : h.tile) * row;
  if (gathers()) count += weights + open_rows * row;
  if (problem.has(kMoments)) count += 2 * target_vector();
  if (problem.recomputes()) count += 2 * w.window * target_vector();
  if (!reduces()) count += 2 * full_operands(*this) * w.tile * words(*this, target_vector());
  return count;
}

int64_t StencilConfig::min_blocks() const {
  double block = ceil_div(threads(), 32) * 32 * (kRegisterMargin * registers() + kSpareRegisters);
  return std::clamp<int64_t>(kRegisterFile / block, 1, kMaxResidentBlocks);
}

// In issue slots for the whole problem.
double StencilConfig::cost() const {
  const auto& [d, h, w] = axes;
  double pass = pass_slots(*this);
  double tile = kTileSetUp + pass * passes() / (d.upsample * (rolled ? h.upsample : 1)) +
                writing_slots(*this);
  double lanes_run = ceil_div(vectors(), lanes) * lanes;
  double compute = tile * tiles() * lanes_run;
  double memory =
      kSlotsPerByte * (problem.bytes(kX) + problem.bytes(kY)) * (problem.has(kDx) ? 2 : 1);

  double resident = std::min(kRegisterFile / registers(), kResidentThreads);
  double in_flight =
      resident * (ahead + 1) * w.loads() * source_tensors() * source_vector() * problem.item_size();
  memory *=
      1 + kHalfSpeedBytes / in_flight + kHaloPenalty * sources_of_pass(*this) / (h.tile * w.tile);
  compute *=
      1 + kHalfSpeedThreads / resident + std::max(0.0, pass - kCachedSlots) / kHalfSpeedSlots;
  double threads = double(tiles()) * lanes_run * (gathers() ? passes() : 1);
  double shape = h.tile > 1 && h.window > 1
                     ? 1 + kColumnPenalty * std::min(w.tile, kMaxPenalisedColumns)
                     : kFlatPenalty;
  return std::hypot(compute, memory) * shape * std::max(1.0, kFullGrid / threads);
}

std::vector<StencilConfig> varied_best(std::vector<StencilConfig> all, size_t count) {
  std::vector<double> costs;
  for (const StencilConfig& c : all) costs.push_back(c.cost());
  std::vector<StencilConfig> chosen;
  while (chosen.size() < std::min(count, all.size())) {
    size_t best = std::min_element(costs.begin(), costs.end()) - costs.begin();
    const StencilConfig& taken = chosen.emplace_back(all[best]);
    costs[best] = INFINITY;
    for (size_t i = 0; i < all.size(); ++i) {
      const StencilConfig& c = all[i];
      if (int(taken.registers() / kRegisterBand) == int(c.registers() / kRegisterBand))
        costs[i] *= kSameBand;
      if (taken.pairs() != c.pairs() || taken.rolled != c.rolled) continue;
      costs[i] *= kSameChannels * (taken.axes[1].tile == c.axes[1].tile ? kSameSide : 1) *
                  (taken.axes[2].tile == c.axes[2].tile ? kSameSide : 1);
    }
  }
  return chosen;
}

}  // namespace jcc
