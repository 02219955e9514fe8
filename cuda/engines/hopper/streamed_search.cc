// Chooses the configuration of streamed.cu by a cost model.
#include <cmath>

#include "engines/hopper/streamed.h"

namespace jcc {
namespace {

constexpr int64_t kLineBytes = 128;
constexpr int kOpensBox = 3, kClosesBox = 4;  // Columns of VISITS.
constexpr int64_t kMinSlots = 2, kMaxSlots = 8, kMaxLead = 4;
constexpr int64_t kMinPreparedBoxes = 3;  // One is prepared, and each team multiplies one.
// Bytes a clock for each multiprocessor.
constexpr double kSharedRate = 128, kL2Rate = 32, kMemoryRate = 13;
// Clocks.
constexpr double kItemSetUp = 2000, kLaunches = 8000, kWriterTurn = 250, kPreparingLine = 14;
// With more than this times the problem's own floor, cuDNN is faster.
constexpr double kHopeless = 2.2;

// A warpgroup's registers hold the widest block only if there are few of them.
constexpr std::pair<int64_t, int64_t> kWritersAndColumns[] = {
    {4, 128}, {4, 96}, {3, 192}, {3, 128}, {2, 256}, {2, 192}, {2, 128}};

double memory_clocks(const Problem& p, int64_t multiprocessors) {
  double bytes = 0;
  for (const auto& operands : {p.inputs(), p.outputs()}) {
    for (const Operand& operand : operands) bytes += operand.bytes();
  }
  return bytes / multiprocessors / kMemoryRate;
}

// A step multiplies 64 pixels by a line of channels, and takes two clocks for each column.
double floor_clocks(const Problem& p, int64_t multiprocessors) {
  double lines = double(p.taps()) * p.channels * p.item_size() / kLineBytes;
  return std::max(memory_clocks(p, multiprocessors),
                  p.operand(kY).elements() / 64.0 * lines * 2 / multiprocessors);
}

int64_t box_loads(const StreamedConfig& c) {
  int64_t count = 0;
  for (const auto& visit : c.visits().first) count += visit[kOpensBox];
  return count;
}

double clocks(const StreamedConfig& c, int64_t multiprocessors) {
  const HopperConfig& t = c.tile;
  double taps = t.problem.taps(), step = 2.0 * t.target_block;
  double loaded = taps * c.slot_weight_bytes() + box_loads(c) * t.span_pixels() * kLineBytes;
  double read = taps * t.writers * (64 + t.target_block) * kLineBytes;
  double slab =
      std::max({taps * t.writers * step, taps * (step + kWriterTurn), (read + loaded) / kSharedRate,
                loaded / kL2Rate, c.prepares() * t.span_pixels() * kPreparingLine});
  double item = slab * c.slabs() / t.phases() + kItemSetUp;
  double arranging = 2.0 * c.arranged_bytes() / multiprocessors / kMemoryRate;
  return kLaunches + arranging +
         std::max(ceil_div(c.items(), multiprocessors) * item,
                  memory_clocks(t.problem, multiprocessors));
}

// Each further slot goes to the ring that reaches less far ahead.
bool fill_rings(StreamedConfig& c, int64_t shared_bytes) {
  int64_t taps = c.tile.problem.taps(), boxes = box_loads(c);
  c.box_slots = c.prepares() ? kMinPreparedBoxes : kMinSlots, c.weight_slots = kMinSlots;
  if (c.shared_bytes() > shared_bytes) return false;
  auto grows = [&](int64_t& slots) {
    ++slots;
    if (slots <= kMaxSlots && c.shared_bytes() <= shared_bytes) return true;
    --slots;
    return false;
  };
  while ((c.box_slots - 1) * taps <= (c.weight_slots - 1) * boxes
             ? grows(c.box_slots) || grows(c.weight_slots)
             : grows(c.weight_slots) || grows(c.box_slots)) {
  }
  return true;
}

// The first team must get that far ahead on what the rings hold. A 1x1 layer gains nothing.
int64_t longest_lead(const StreamedConfig& c) {
  if (c.tile.writers % 2 || c.tile.problem.taps() == 1) return 0;
  int64_t fewest = c.tile.problem.taps(), taps = 0;
  for (const auto& visit : c.visits().first) {
    taps = visit[kOpensBox] ? 1 : taps + 1;
    if (visit[kClosesBox]) fewest = std::min(fewest, taps);
  }
  return std::min({kMaxLead, c.weight_slots - 1, (c.box_slots - c.prepares()) * fewest});
}

// So that a tile can take several small samples.
Problem with_batch_as_axis(Problem p) {
  if (p.rank < 3) p.axes[0].x = p.axes[0].y = p.batch, p.batch = 1, p.rank = 3;
  return p;
}

std::vector<std::array<int64_t, 3>> shapes_of(int64_t strips) {
  std::vector<std::array<int64_t, 3>> shapes;
  for (int64_t depth = 1; depth <= strips; ++depth) {
    if (strips % depth) continue;
    shapes.push_back({depth, 1, strips / depth * 64});
    for (int64_t down = 1; down <= strips / depth; ++down) {
      if (strips / depth % down == 0)
        shapes.push_back({depth, 8 * down, 8 * strips / depth / down});
    }
  }
  return shapes;
}

}  // namespace

std::optional<StreamedConfig> streamed_config(const Problem& p, HopperLimits limits) {
  if (!p.forward() || p.groups > 1 || !suits_tensor_copies(p)) return {};
  // With one tap, or in TF32, the products would wait for the steps.
  bool can_prepare = p.op == Op::kFprop && !p.strided() && p.taps() > 1 && p.item_size() == 2;
  if (!p.prologue.empty() && !can_prepare) return {};
  std::optional<Problem> joined = p.taps() == 1 ? with_axes_joined(p) : std::nullopt;
  int64_t sample_pixels = p.sample_pixels();
  StreamedConfig c{
      {joined ? *joined : with_batch_as_axis(p), p.op == Op::kDgrad, true, {}, sample_pixels}};
  c.batch_is_axis = !joined && p.rank < 3;
  c.tile.source_block = c.tile.source_slab = kLineBytes / p.item_size();
  double least = p.offers("cudnn") ? kHopeless * floor_clocks(p, limits.multiprocessors) : INFINITY;
  std::optional<StreamedConfig> best;
  for (auto [writers, columns] : kWritersAndColumns) {
    c.tile.writers = writers, c.tile.write_columns = c.tile.target_block = columns;
    if (!c.tile.pairs_up()) continue;
    for (const auto& shape : shapes_of(writers)) {
      bool mixes_samples =
          joined ? joined->batch < p.batch && sample_pixels % shape[2] : p.rank < 3 && shape[0] > 1;
      if (mixes_samples && (p.moments == Extent::kSample || p.has_input_operands())) continue;
      if (!cut_into_tiles(c.tile, shape) || !fill_rings(c, limits.shared_bytes)) continue;
      c.lead = longest_lead(c);
      double cost = clocks(c, limits.multiprocessors);
      if (cost < least && c.workspace() <= p.workspace) least = cost, best = c;
    }
  }
  return best;
}

}  // namespace jcc
