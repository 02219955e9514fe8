#include "engines/hopper/config.h"

#include <sstream>
#include <tuple>

#include "steps/source.h"

namespace jcc {
namespace {

constexpr int64_t kSwizzleBytes = 1024;
constexpr int64_t kBarrierBytes = 24;  // Of a stage.
constexpr int kMaxRegisters = 248;
// Registers that each job needs; with fewer it spills.
constexpr int kBesideSums = 32, kToLoad = 40, kToPrepare = 48, kToSumSlab = 8;
constexpr int kForSmallOperands = 16, kForMoments = 8;
constexpr int kSquareSums = 32, kToLoadSlab = 8;
constexpr int64_t kSquareBytes = 32 * 33 * sizeof(float);

int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// Every choice of one value from each axis, the last axis fastest.
template <typename Values>
Table combinations(const std::vector<HopperAxis>& axes, Values values) {
  Table rows;
  for (int64_t a : values(axes[0])) {
    for (int64_t b : values(axes[1])) {
      for (int64_t c : values(axes[2])) rows.push_back({a, b, c});
    }
  }
  return rows;
}

auto of_boxes(int64_t HopperAxis::Box::* field) {
  return [field](const HopperAxis& axis) {
    std::vector<int64_t> values;
    for (const HopperAxis::Box& box : axis.boxes) values.push_back(box.*field);
    return values;
  };
}

std::vector<int64_t> target_phases(const HopperAxis& axis) {
  std::vector<int64_t> values;
  for (int64_t i = 0; i < axis.target_step; ++i) values.push_back(i);
  return values;
}

}  // namespace

int64_t HopperConfig::source_channels() const {
  return (from_y ? problem.features : problem.channels) / problem.groups;
}

int64_t HopperConfig::target_channels() const {
  return (from_y ? problem.channels : problem.features) / problem.groups;
}

int64_t HopperConfig::weight_stride(bool of_source) const {
  const Problem& p = problem;
  if (of_source == from_y) return p.taps_major ? 1 : p.taps() * p.channels / p.groups;
  return p.taps_major ? p.features : 1;
}

int64_t HopperConfig::boxes() const {
  return axes[0].boxes.size() * axes[1].boxes.size() * axes[2].boxes.size();
}

int64_t HopperConfig::phases() const {
  return axes[0].target_step * axes[1].target_step * axes[2].target_step;
}

int64_t HopperConfig::variants() const {
  return problem.groups * ceil_div(source_channels(), source_block) *
         ceil_div(target_channels(), target_block);
}

int64_t HopperConfig::workers(int64_t multiprocessors) const {
  int64_t runs = problem.copies > 1 ? problem.copies : tiles();
  int64_t most = multiprocessors / variants();
  if (partial_width()) {
    most = std::min<int64_t>(most,
                             (problem.workspace - dz_bytes()) / (partial_width() * sizeof(float)));
  }
  // No more than it takes to keep the longest of them that short.
  return ceil_div(runs, ceil_div(runs, std::max<int64_t>(most, 1)));
}

int64_t HopperConfig::partial_width() const {
  if (problem.has(kMoments)) return 2 * target_channels();
  if (!gathers() || problem.copies > 1) return 0;
  return problem.operand(kW).elements() + problem.sums_bias() * problem.values().shape.back();
}

int64_t HopperConfig::dz_bytes() const {
  return rewrites() && !writes && problem.writes() ? aligned(problem.bytes(kY)) : 0;
}

int64_t HopperConfig::source_bytes() const {
  return boxes() * span_pixels() * source_block * problem.item_size();
}

int64_t HopperConfig::partner_bytes() const {
  return gathers() * phases() * tile_pixels() * target_block * problem.item_size();
}

int64_t HopperConfig::prepared_bytes() const {
  int64_t activated = prologue_of_source() ? source_bytes() : partner_bytes();
  return !problem.prologue.empty() * activated + (rewrites() || problem.sums_bias()) * dy_bytes();
}

int64_t HopperConfig::source_box_bytes() const {
  return round_up(span_pixels() * source_slab * problem.item_size(), kSwizzleBytes);
}

// A tile has a multiple of 16 pixels, so this needs no rounding.
int64_t HopperConfig::partner_box_bytes() const {
  return tile_pixels() * partner_slab() * problem.item_size();
}

int64_t HopperConfig::partner_at() const {
  return boxes() * source_block / source_slab * source_box_bytes();
}

int64_t HopperConfig::saved_boxes_at() const { return partner_at() + partner_bytes(); }

int64_t HopperConfig::stage_bytes() const {
  return saved_boxes_at() + rewrites() * (dy_is_source() ? partner_at() : partner_bytes());
}

int64_t HopperConfig::weight_bytes() const {
  return writes * problem.taps() * depth_steps() * 32 * target_block;
}

// The bias, or each feeding warp's sums for its gradient.
int64_t HopperConfig::channel_value_bytes() const {
  if (!problem.sums_bias()) return problem.starts_from_bias() * target_block * sizeof(float);
  return 4 * feeders * (dy_is_source() ? source_block : target_block) * sizeof(float);
}

int64_t HopperConfig::shared_bytes() const {
  return stages * (stage_bytes() + kBarrierBytes) + weight_bytes() + channel_value_bytes();
}

std::vector<HopperConfig::Tap> HopperConfig::taps() const {
  std::vector<Tap> list;
  const auto &down = axes[1], &across = axes[2];
  for (const HopperAxis::Tap& a : axes[0].taps) {
    for (const HopperAxis::Tap& b : down.taps) {
      for (const HopperAxis::Tap& c : across.taps) {
        int64_t box = (a.box * down.boxes.size() + b.box) * across.boxes.size() + c.box;
        int64_t pixel = (a.offset * down.span + b.offset) * across.span + c.offset;
        list.push_back({box, pixel * source_slab * problem.item_size(),
                        (a.target_phase * down.target_step + b.target_phase) * across.target_step +
                            c.target_phase});
      }
    }
  }
  return list;
}

int64_t HopperConfig::offset_in_stage(const Tap& tap) const {
  return tap.box * source_block / source_slab * source_box_bytes() + tap.offset;
}

// A product for each slab under each tap. Those that could be joined come together.
std::vector<HopperConfig::Product> HopperConfig::single_slabs() const {
  std::vector<Tap> all = taps();
  std::vector<Product> list;
  for (int64_t partner = 0; partner < target_block; partner += source_as_rows ? target_block : 64) {
    for (int64_t slab = 0; slab < source_block / source_slab; ++slab) {
      for (int64_t tap = 0; tap < problem.taps(); ++tap) {
        int64_t box = (all[tap].phase * target_block + partner) / partner_slab();
        list.push_back({offset_in_stage(all[tap]) + slab * source_box_bytes(),
                        0,
                        partner_at() + box * partner_box_bytes(),
                        partner,
                        source_as_rows ? target_block : source_slab,
                        {{tap, slab * source_slab}}});
      }
    }
  }
  std::stable_sort(list.begin(), list.end(), [](const Product& a, const Product& b) {
    return std::tie(a.partner_offset, a.source_offset) <
           std::tie(b.partner_offset, b.source_offset);
  });
  return list;
}

HopperConfig::Shares HopperConfig::shares() const {
  if (!gathers() || by_warps()) return {};
  size_t most =
      (source_as_rows ? 64 : std::min<int64_t>(256, 2 * (registers_at_launch() - kBesideSums))) /
      source_slab;
  auto joined = [&](const std::vector<Product>& singles) {
    std::vector<Product> list;
    for (const Product& next : singles) {
      Product* last = list.empty() ? nullptr : &list.back();
      int64_t count = last ? last->atoms.size() : 0,
              apart = last ? next.source_offset - last->source_offset : 0;
      if (!last || size_t(count) == most || last->partner_offset != next.partner_offset ||
          (count > 1 && apart != count * last->stride)) {
        list.push_back(next);
        continue;
      }
      last->stride = apart / count;
      last->atoms.push_back(next.atoms[0]);
      if (!source_as_rows) last->columns += source_slab;
    }
    return list;
  };
  // Rows are always 64, so they are joined before being shared out, and columns afterwards.
  std::vector<Product> all = source_as_rows ? joined(single_slabs()) : single_slabs();
  Shares shares;
  for (int64_t i = 0; i < gatherers; ++i) {
    std::vector<Product> share(all.begin() + i * all.size() / gatherers,
                               all.begin() + (i + 1) * all.size() / gatherers);
    for (Product& product : share) {
      if (source_as_rows) product.atoms.resize(most, {-1, 0});
    }
    shares.push_back(source_as_rows ? share : joined(share));
  }
  return shares;
}

std::optional<HopperConfig::WarpShares> HopperConfig::warp_shares() const {
  std::vector<Product> all = single_slabs();
  WarpShares found;
  for (int64_t slab = 0; slab < target_block / partner_slab(); slab += slabs_each) {
    for (size_t next = 0; next < all.size();) {
      int64_t phase_at = all[next].partner_offset;
      found.shares.push_back({phase_at + slab * partner_box_bytes(), slab * partner_slab()});
      for (int64_t i = 0; i < atoms_each; ++i) {
        if (next == all.size() || all[next].partner_offset != phase_at) {
          found.atoms.push_back({0, -1, 0});
          continue;
        }
        auto [tap, channel] = all[next].atoms[0];
        found.atoms.push_back({all[next++].source_offset, tap, channel});
      }
    }
  }
  found.parts = std::min<int64_t>(4 * gatherers / found.shares.size(), tile_pixels() / 8);
  bool room = 4 * gatherers * kSquareBytes <= stages * stage_bytes() + weight_bytes();
  return found.parts && room ? std::optional(found) : std::nullopt;
}

// A multiprocessor has 512 registers for each thread of a warpgroup. They are handed out evenly at
// launch, and the jobs can then trade them in eights.
int64_t HopperConfig::registers_at_launch() const {
  return std::min(512 / (threads() / 128) / 8 * 8, kMaxRegisters);
}

// A writer's thread holds the full operands of all of its sums, and its share of the moments.
int64_t HopperConfig::operand_registers() const {
  if (gathers()) return write_columns / 2 * problem.steps_to_dx() * problem.item_size() / 4;
  int64_t small = 0;
  for (size_t i = problem.starts_from_bias(); i < problem.epilogue.size(); ++i)
    small += problem.has(operand_of(i)) && problem.epilogue[i].extent != Extent::kFull;
  return write_columns / 2 * problem.full_operand_bytes() / 4 + (small ? kForSmallOperands : 0) +
         problem.has(kMoments) * kForMoments;
}

std::optional<HopperConfig::Registers> HopperConfig::registers(const Shares& shares) const {
  int64_t groups = threads() / 128, even = registers_at_launch();
  int64_t widest = writes * write_columns, gathered = 0;
  for (const auto& share : shares) {
    if (share.empty()) return std::nullopt;
    int64_t columns = 0;
    for (const Product& product : share)
      columns += product.columns, widest = std::max(widest, product.columns);
    gathered = std::max(gathered, columns);
  }
  int64_t dy_slabs = dy_is_source() ? source_block / source_slab : target_block / partner_slab();
  Registers r{even,
              prepares() ? kToPrepare + kToSumSlab * (problem.sums_bias() ? dy_slabs : 1) : kToLoad,
              write_columns / 2 + kBesideSums + operand_registers(), gathered / 2 + kBesideSums};
  if (by_warps()) r.gatherer += slabs_each * (atoms_each * kSquareSums + kToLoadSlab);
  if (std::max({r.feeder, r.writer, r.gatherer}) <= even) return Registers{even, even, even, even};
  // The assembler fits each product within the registers at launch, whatever is traded later.
  if (widest / 2 + kBesideSums > even || std::max(r.writer, r.gatherer) > kMaxRegisters ||
      groups < 3)
    return std::nullopt;
  int64_t spare = even * groups - feeders * r.feeder - writers * r.writer - gatherers * r.gatherer;
  if (spare < 0) return std::nullopt;
  for (int round = 0; round < 2; ++round) {
    for (auto [count, each] :
         {std::pair{writers, &r.writer}, {feeders, &r.feeder}, {gatherers, &r.gatherer}}) {
      if (8 * count <= spare && *each < kMaxRegisters) *each += 8, spare -= 8 * count;
    }
  }
  return r;
}

TensorView HopperConfig::view(bool of_source) const {
  TensorView view{{(of_source ? source_channels() : target_channels()) * problem.groups, 0, 0, 0,
                   problem.batch},
                  {of_source ? source_slab : partner_slab(), 0, 0, 0, 1},
                  {1, 0, 0, 0, 1}};
  for (int i = 0; i < 3; ++i) {
    const HopperAxis& axis = axes[2 - i];
    view.sizes[1 + i] = of_source ? axis.source_size : axis.target_size;
    view.steps[1 + i] = of_source ? axis.source_step : axis.target_step;
    view.box[1 + i] = (of_source ? axis.span : axis.tile) * view.steps[1 + i];
  }
  return view;
}

std::string HopperConfig::name() const {
  std::ostringstream text;
  text << "hopper:" << (from_y ? "y" : "x") << axes[0].tile << "x" << axes[1].tile << "x"
       << axes[2].tile << "_c" << source_block << "x" << target_block << "_l" << source_slab << "_r"
       << problem.rank;
  if (feeders > 1) text << "_f" << feeders;
  if (writes) text << "_w" << writers << "x" << write_columns;
  if (gathers()) text << "_g" << gatherers << (source_as_rows ? "r" : "c");
  if (by_warps()) text << atoms_each << "x" << slabs_each;
  text << "_s" << stages;
  return text.str();
}

KernelSource HopperConfig::tile_source(const std::string& file) const {
  const Problem& p = problem;
  int64_t group_channels = p.channels / p.groups, group_features = p.features / p.groups;
  KernelSource source = source_with_steps(file, p, true);
  source.constants({
      {"BATCH", p.batch},
      {"COPIES", p.copies},
      {"GROUPS", p.groups},
      {"TAPS", p.taps()},
      {"SAMPLE_PIXELS", sample_pixels},
      {"SOURCE_CHANNELS", source_channels()},
      {"TARGET_CHANNELS", target_channels()},
      {"SOURCE_BLOCK", source_block},
      {"TARGET_BLOCK", target_block},
      {"SOURCE_SLAB", source_slab},
      {"PARTNER_SLAB", partner_slab()},
      {"GROUP_STRIDE", group_features * (p.taps_major ? 1 : p.taps() * group_channels)},
      {"TAP_STRIDE", group_channels * (p.taps_major ? p.features : 1)},
      {"SOURCE_STRIDE", weight_stride(true)},
      {"TARGET_STRIDE", weight_stride(false)},
      {"BOXES", boxes()},
      {"PHASES", phases()},
      {"SOURCE_BOX_BYTES", source_box_bytes()},
      {"PARTNER_BOX_BYTES", partner_box_bytes()},
      {"THREADS", threads()},
      {"WRITERS", writers},
      {"WRITE_COLUMNS", write_columns},
      {"MOMENTS", p.has(kMoments)},
      {"REGISTERS", registers_at_launch()},
  });
  for (auto [name, field] : {std::pair{"TILE", &HopperAxis::tile},
                             {"TILES", &HopperAxis::tiles},
                             {"SPAN", &HopperAxis::span},
                             {"SOURCE_STEP", &HopperAxis::source_step},
                             {"TARGET_STEP", &HopperAxis::target_step},
                             {"TARGET_SIZE", &HopperAxis::target_size}}) {
    source.list(name, {axes[0].*field, axes[1].*field, axes[2].*field});
  }
  return source.table("BOX_STARTS", combinations(axes, of_boxes(&HopperAxis::Box::start)))
      .table("PHASE_STARTS", combinations(axes, target_phases));
}

KernelSource HopperConfig::source() const {
  const Problem& p = problem;
  Shares gathered = shares();
  Registers r = *registers(gathered);
  int64_t weights_at = stages * stage_bytes(), values_at = weights_at + weight_bytes();
  KernelSource source = tile_source("hopper.cu");
  if (gathers()) source.define("GATHERS");
  source.constants({
      {"BIAS", p.starts_from_bias()},
      {"BIAS_GRAD", p.sums_bias()},
      {"WIDE_DW", p.wide(kW)},
      {"REWRITES", rewrites()},
      {"STORES_DZ", dz_bytes() > 0},
      {"PROLOGUE_OF_SOURCE", prologue_of_source()},
      {"PREPARES", prepares()},
      {"DY_IS_SOURCE", dy_is_source()},
      {"WEIGHTS", p.operand(kW).elements() / p.copies},
      {"SUMS_WIDTH", partial_width()},
      {"STAGES", stages},
      {"LOADED_BYTES", loaded_bytes()},
      {"STAGE_BYTES", stage_bytes()},
      {"PARTNER_AT", partner_at()},
      {"SAVED_BOXES_AT", saved_boxes_at()},
      {"WEIGHTS_AT", weights_at},
      {"CHANNEL_VALUES_AT", values_at},
      {"BARRIERS_AT", values_at + channel_value_bytes()},
      {"FEEDERS", feeders},
      {"GATHERERS", gatherers},
      {"SOURCE_AS_ROWS", source_as_rows},
      {"FEEDER_REGISTERS", r.feeder},
      {"WRITER_REGISTERS", writers ? r.writer : r.at_launch},
      {"GATHERER_REGISTERS", r.gatherer},
  });
  std::vector<int64_t> tap_offsets, tap_phases;
  for (const Tap& tap : taps())
    tap_offsets.push_back(offset_in_stage(tap)), tap_phases.push_back(tap.phase);
  Table product_places, atom_places, share_places;
  for (const auto& share : gathered) {
    int64_t first = product_places.size(), sums = 0;
    for (const Product& one : share) {
      product_places.push_back({one.source_offset, one.stride, one.partner_offset,
                                one.partner_channel, one.columns, sums,
                                int64_t(atom_places.size())});
      for (auto [tap, channel] : one.atoms) atom_places.push_back({tap, channel});
      sums += one.columns / 2;
    }
    share_places.push_back({first, int64_t(product_places.size()), sums});
  }
  if (by_warps()) {
    WarpShares warps = *warp_shares();
    source.define("BY_WARPS").constant("ATOMS_EACH", atoms_each).constant("SLABS_EACH", slabs_each);
    source.constant("PARTS", warps.parts).table("ATOMS", warps.atoms).table("SHARES", warps.shares);
  } else if (gathers()) {
    source.table("PRODUCTS", product_places);
    source.table("ATOMS", atom_places).table("SHARES", share_places);
  }
  return source.list("TAP_OFFSETS", tap_offsets)
      .list("TAP_PHASES", tap_phases)
      .table("OWN_STARTS", combinations(axes, of_boxes(&HopperAxis::Box::own)));
}

}  // namespace jcc
