// Lists the configurations of hopper.cu that fit a problem, and ranks them by a cost model.
#include <cmath>

#include "engines/hopper/config.h"

namespace jcc {
namespace {

constexpr int64_t kMaxStages = 6, kMaxFeeders = 3, kMaxWarpgroups = 6;
// Blocks of channels load the same tiles again. With more of them than this, cuDNN is faster.
constexpr int64_t kMaxBlocks = 8;
constexpr int64_t kMaxUnrolled = 160;  // Products in a job's loop, to bound the compile time.
constexpr int64_t kMaxSquares = 5;     // Of 32 by 32 weights, that a warp's registers hold.

// Bytes a clock for each multiprocessor.
constexpr double kSharedRate = 128, kL2Rate = 30, kMemoryRate = 13;
// Clocks.
constexpr double kGatherSetUp = 200, kUnitSetUp = 200, kWriterTurn = 100, kFeederTurn = 300;
constexpr double kLoadLatency = 1500;
// Of a warp's TF32 product on its quarter of the tensor cores, and of its start on a run of pixels.
constexpr double kWarpProduct = 9, kRunSetUp = 60, kWarpTurn = 200;
constexpr double kActivatedColumn = 7, kPlainColumn = 2;
constexpr double kFeederPassBytes = 2048, kSlowPass = 220, kRewritingPass = 110, kSummingPass = 50;
constexpr double kFurtherFeeder = 0.7;  // Of the first one's speed.
// The jobs' times overlap, but not perfectly: they add as a norm of this order.
constexpr double kOverlapOrder = 4;
// By the stages that are left for loading.
constexpr double kOneStagePenalty = 1.1, kTwoStagesPenalty = 1.03;
// For each beyond four in a kernel that gathers, since all jobs then have fewer registers.
constexpr double kWarpgroupPenalty = 1.03;

struct Ranked {
  double clocks;
  HopperConfig config;
};

// A product takes the longer of its arithmetic and the reading of its operands.
double reading_clocks(int64_t columns) { return (64 + columns) * 32 / kSharedRate; }
double product_clocks(int64_t columns) { return std::max(columns / 2.0, reading_clocks(columns)); }

// A lone warp mostly waits for its own results, so further feeders are nearly free.
double feeding_clocks(const HopperConfig& c) {
  const Problem& p = c.problem;
  auto is_slow = [](const Step& step) { return !step.adds() && step.kind != "relu"; };
  bool slow = std::any_of(p.prologue.begin(), p.prologue.end(), is_slow) ||
              (c.rewrites() && std::any_of(p.epilogue.begin(), p.epilogue.end(), is_slow));
  double pass = slow                                  ? kSlowPass
                : c.rewrites() || !p.prologue.empty() ? kRewritingPass
                                                      : kSummingPass;
  return c.prepared_bytes() / kFeederPassBytes * pass / (1 + kFurtherFeeder * (c.feeders - 1));
}

// Clocks for a tile: on the tensor cores, in shared memory, and for the slowest gatherer.
struct Gathering {
  double multiplying = 0, reading = 0, longest = 0;
};

Gathering gathering_of(const HopperConfig& c, const HopperConfig::Shares& shares) {
  Gathering g;
  for (const auto& share : shares) {
    double before = g.multiplying;
    for (const HopperConfig::Product& product : share) {
      g.multiplying += c.tile_pixels() / 16 * product_clocks(product.columns);
      g.reading += c.tile_pixels() / 16 * reading_clocks(product.columns);
    }
    g.longest = std::max(g.longest, g.multiplying - before + kGatherSetUp);
  }
  return g;
}

Gathering gathering_of(const HopperConfig& c, const HopperConfig::WarpShares& warps) {
  int64_t runs = c.tile_pixels() / 8, own_runs = ceil_div(runs, warps.parts);
  int64_t count = warps.shares.size(), rows = c.atoms_each * (c.source_channels() > 16 ? 32 : 16);
  double run = rows / 16 * c.slabs_each * 4 * kWarpProduct;
  return {ceil_div(count * warps.parts, 4) * own_runs * run + kWarpTurn,
          count * runs * (rows + 32 * c.slabs_each) * 32 / kSharedRate,
          own_runs * (run + kRunSetUp) + 2 * kWarpTurn};
}

double clocks(const HopperConfig& c, const Gathering& gathering, int64_t multiprocessors) {
  const Problem& p = c.problem;
  double strips = c.writes * c.tile_pixels() / 64.0 * c.target_block / c.write_columns;
  double written = strips * p.taps() * c.depth_steps();
  double writing = written * product_clocks(c.write_columns),
         reading = written * reading_clocks(c.write_columns) + gathering.reading;
  double results = p.forward() ? p.output_ports.size() - p.has(kGated) / 2.0 : 1;
  double value_bytes = size_of(p.values().dtype) * results + p.full_operand_bytes();
  double stored = strips * c.phases() * 64 * c.write_columns * value_bytes;
  double prepared = c.prepared_bytes();
  bool rewrites = c.rewrites() || !p.prologue.empty();
  bool activates =
      c.gathers() ? p.steps_to_dx() > 0 : p.has_activation() || p.has(kMoments) || p.has(kGated);
  double epilogue = kUnitSetUp + c.write_columns * (activates ? kActivatedColumn : kPlainColumn);
  if (c.gathers() && activates) epilogue += kLoadLatency;
  int64_t workers = c.workers(multiprocessors);
  double rounds = ceil_div(p.copies > 1 ? p.copies : c.tiles(), workers) *
                  (p.copies > 1 ? c.tiles() / p.copies : 1);
  double moved = (p.bytes(kX) + p.bytes(kY)) * (p.has(kDx) ? 2 : 1) +
                 p.has(kCarried) * p.bytes(kX) + p.values().elements() * p.full_operand_bytes();

  double total = 0;
  for (double busy : {
           writing + gathering.multiplying,
           reading + (c.loaded_bytes() + stored + prepared * (rewrites ? 3 : 1)) / kSharedRate,
           (c.loaded_bytes() + stored) / kL2Rate,
           moved / multiprocessors / rounds / kMemoryRate,
           c.prepares() ? kFeederTurn + feeding_clocks(c) : 0,
           c.writes ? (writing + strips * c.phases() * epilogue + kWriterTurn) / c.writers : 0,
           gathering.longest,
       }) {
    total += std::pow(busy, kOverlapOrder);
  }
  int64_t loading = c.stages - c.prepares();
  double per_tile = std::pow(total, 1 / kOverlapOrder) * (loading < 2   ? kOneStagePenalty
                                                          : loading < 3 ? kTwoStagesPenalty
                                                                        : 1);
  per_tile *=
      std::pow(kWarpgroupPenalty, std::max<int64_t>(0, c.threads() / 128 - 4) * c.gathers());
  double partials = 2.0 * workers * c.partial_width() * sizeof(float) / multiprocessors / kL2Rate;
  return (rounds + 1) * per_tile + partials;
}

// Blocks of a multiple of `unit` channels, each the narrowest that needs so few.
std::vector<int64_t> block_widths(int64_t channels, int64_t unit) {
  std::vector<int64_t> widths;
  for (int64_t width = unit; width <= 256; width += unit) {
    if (width == unit || ceil_div(channels, width) < ceil_div(channels, width - unit))
      widths.push_back(width);
  }
  return widths;
}

std::vector<std::array<int64_t, 3>> tile_shapes(const HopperConfig& c) {
  std::vector<std::array<int64_t, 3>> shapes;
  auto size = [&](int axis) { return c.problem.axes[axis].y; };
  for (int64_t depth : {1, 2, 4}) {
    for (int64_t height : {1, 2, 4, 6, 8, 14, 16, 32}) {
      for (int64_t width : {8, 16, 24, 32, 56, 64, 128, 192, 256}) {
        int64_t eights = c.writes ? 8 : 2;
        int64_t least_height = height == 1 ? 1 : eights, least_width = height == 1 ? 8 * eights : 8;
        bool whole = height % least_height == 0 && width % least_width == 0;
        bool needed =
            depth <= size(0) && height - least_height < size(1) && width - least_width < size(2);
        if (whole && needed && depth * height * width <= 512)
          shapes.push_back({depth, height, width});
      }
    }
  }
  return shapes;
}

class Search {
 public:
  explicit Search(HopperLimits limits) : limits_(limits) {}

  // The best of each tiling.
  std::vector<Ranked> found;

  void try_tiles(HopperConfig c) {
    for (const auto& shape : tile_shapes(c)) {
      if (cut_into_tiles(c, shape)) try_blocks(c);
    }
  }

 private:
  int64_t most_variants(const Problem& p) const {
    return p.copies > 1 ? limits_.multiprocessors
                        : std::min(limits_.multiprocessors, kMaxBlocks * p.groups);
  }

  void try_blocks(HopperConfig c) {
    for (int64_t line : {128, 64}) {
      c.source_slab = line / c.problem.item_size();
      bool half_empty = line == 128 && c.source_channels() <= c.source_slab / 2;
      bool needless =
          line == 64 && c.source_channels() % (2 * c.source_slab) == 0 && c.problem.taps() <= 9;
      if (c.by_warps() ? line == 64 : half_empty || needless) continue;
      std::vector<int64_t> whole = {ceil_div(c.source_channels(), c.source_slab) * c.source_slab};
      for (int64_t source : c.writes ? whole : block_widths(c.source_channels(), c.source_slab)) {
        for (int64_t target : block_widths(c.target_channels(), 32)) {
          c.source_block = source, c.target_block = target;
          for (c.stages = kMaxStages; c.stages >= 2 && c.shared_bytes() > limits_.shared_bytes;)
            --c.stages;
          if (c.stages >= 2 && c.variants() <= most_variants(c.problem)) try_jobs(c);
        }
      }
    }
  }

  void try_jobs(HopperConfig c) {
    if (c.writes && c.problem.taps() * c.depth_steps() > kMaxUnrolled) return;
    if (c.gathers() && c.problem.taps() * c.source_block * c.target_block > 512 * 128) return;
    best_.reset();
    for (c.feeders = 1; c.feeders <= (c.prepares() ? kMaxFeeders : 1); ++c.feeders) {
      if (c.shared_bytes() > limits_.shared_bytes) break;
      for (c.gatherers = c.gathers(); c.gatherers <= 3 * c.gathers(); ++c.gatherers) {
        for (c.writers = c.writes; c.writers <= c.writes * (4 - c.gatherers); ++c.writers) {
          if (c.threads() > 128 * kMaxWarpgroups) break;
          c.by_warps() ? try_warp_shares(c) : try_shares(c);
        }
      }
    }
    if (best_) found.push_back(*best_);
  }

  void try_shares(HopperConfig c) {
    for (bool as_rows : {true, false}) {
      c.source_as_rows = as_rows;
      if (!as_rows && (!c.gathers() || c.target_block % 64)) continue;
      // Each copy's dw is written as it stands, so the columns must run along it.
      if (c.problem.copies > 1 && c.weight_stride(!as_rows) != 1) continue;
      HopperConfig::Shares shares = c.shares();
      if (c.gathers() && int64_t(shares.back().size()) * c.tile_pixels() / 16 > kMaxUnrolled)
        continue;
      try_columns(c, shares, gathering_of(c, shares));
    }
  }

  void try_warp_shares(HopperConfig c) {
    for (c.slabs_each = 1; c.slabs_each <= kMaxSquares; ++c.slabs_each) {
      if (c.target_block / c.partner_slab() % c.slabs_each) continue;
      for (c.atoms_each = 1; c.atoms_each * c.slabs_each <= kMaxSquares; ++c.atoms_each) {
        if (auto warps = c.warp_shares()) try_columns(c, {}, gathering_of(c, *warps));
      }
    }
  }

  void try_columns(HopperConfig& c, const HopperConfig::Shares& shares, Gathering gathering) {
    for (int64_t columns : {128, 96, 64, 32}) {
      c.write_columns = columns;
      if (c.target_block % columns || !c.pairs_up() || !c.registers(shares)) continue;
      // A writer sums moments for one set of columns, and they meet in the stages' memory.
      if (c.moment_bytes() &&
          (c.writers % (c.target_block / columns) || c.moment_bytes() > c.stages * c.stage_bytes()))
        continue;
      double cost = clocks(c, gathering, limits_.multiprocessors);
      if (!best_ || cost < best_->clocks) best_ = Ranked{cost, c};
      if (!c.writes) break;
    }
  }

  std::optional<Ranked> best_;  // Of the tiling in hand.
  HopperLimits limits_;
};

std::vector<HopperConfig> best_of(const Problem& problem, bool writes, std::vector<bool> directions,
                                  size_t count, HopperLimits limits) {
  Search search(limits);
  std::optional<Problem> joined = with_axes_joined(problem);
  int64_t sample_pixels = problem.sample_pixels();
  for (bool from_y : directions) {
    if (joined) search.try_tiles({*joined, from_y, writes, {}, sample_pixels});
    if (!joined || problem.taps() > 1)
      search.try_tiles({problem, from_y, writes, {}, sample_pixels});
  }
  std::vector<Ranked>& found = search.found;
  std::stable_sort(found.begin(), found.end(),
                   [](auto& a, auto& b) { return a.clocks < b.clocks; });
  std::vector<HopperConfig> best;
  for (size_t i = 0; i < std::min(count, found.size()); ++i) best.push_back(found[i].config);
  return best;
}

}  // namespace

// The model is good enough that timing a few finds the best. Wide layers get a single try.
std::vector<HopperConfig> hopper_configs(const Problem& p, HopperLimits limits) {
  if (!p.offers("hopper") || !suits_tensor_copies(p) || p.has_input_operands()) return {};
  if (p.has(kMoments) && (p.moments == Extent::kSample || p.groups > 1)) return {};
  bool favoured = p.favours("hopper");
  size_t count = favoured ? 2 : 1;
  if (p.op == Op::kWgrad) return best_of(p, false, {false, true}, 1, limits);
  if (p.op != Op::kBackward) {
    std::vector<HopperConfig> configs = best_of(p, true, {p.op == Op::kDgrad}, count, limits);
    // The model always favours more writers, but the last of them can get in the others' way.
    if (favoured && !configs.empty() && configs[0].writers > 2 && !p.has(kMoments))
      --configs.emplace_back(configs[0]).writers;
    return configs;
  }
  std::vector<HopperConfig> configs;
  if (favoured && p.writes()) configs = best_of(p, true, {!p.transposed}, count, limits);
  // Without the weights there is room for more: wgrad forms dz, and dgrad follows.
  bool strided_dy = p.transposed && p.strided();
  if ((p.has_activation() || p.sums_bias()) && !strided_dy) {
    for (const HopperConfig& config : best_of(p, false, {p.transposed}, 1, limits))
      configs.push_back(config);
  }
  return configs;
}

}  // namespace jcc
