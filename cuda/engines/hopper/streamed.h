// One way to specialise streamed.cu for a problem. Needs no GPU.
#pragma once

#include "engines/hopper/config.h"

namespace jcc {

struct StreamedConfig {
  static constexpr int kArrangeThreads = 256;

  HopperConfig tile;  // With one slab as its block of the source, and a strip for each writer.
  int64_t box_slots = 0, weight_slots = 0;
  int64_t lead = 0;            // Steps. With none, the writers are one team.
  bool batch_is_axis = false;  // The first of the tile's.

  bool prepares() const { return !tile.problem.prologue.empty(); }
  int64_t slabs() const { return ceil_div(tile.source_channels(), tile.source_slab); }
  int64_t target_blocks() const { return ceil_div(tile.target_channels(), tile.target_block); }
  int64_t items() const { return tile.tiles() * tile.phases() * target_blocks(); }
  int64_t teams() const { return lead ? 2 : 1; }
  int64_t partial_rows() const { return tile.tiles() * tile.phases() * teams(); }
  int64_t blocks(int64_t multiprocessors) const;
  int64_t slot_weight_bytes() const;
  int64_t arranged_bytes() const;
  int64_t arrange_blocks() const { return ceil_div(arranged_bytes() / 16, kArrangeThreads); }
  // After the weights, the workspace has the partial sums of the moments.
  int64_t workspace() const;
  int64_t shared_bytes() const;

  // The taps in the order in which an item meets them, as the table VISITS, and where each phase
  // starts.
  std::pair<Table, std::vector<int64_t>> visits() const;
  std::string name() const;
  KernelSource source() const;
};

// Nothing where cuDNN's tiles fit the problem much better.
std::optional<StreamedConfig> streamed_config(const Problem& problem, HopperLimits limits);

}  // namespace jcc
