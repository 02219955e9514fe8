// One way to specialise hopper.cu for a problem, and all that follows from it. Needs no
// GPU.
#pragma once

#include <optional>

#include "engines/hopper/axis.h"
#include "runtime/kernel.h"

namespace jcc {

// How the tensor copies see x or y. Axes run from the channels to the batch.
struct TensorView {
  std::array<int64_t, 5> sizes, box, steps;
};

// What the driver, or the table of architectures, says of the GPU.
struct HopperLimits {
  int64_t multiprocessors, shared_bytes;
};

struct HopperConfig {
  // Slabs of the source under their taps, which lie `stride` bytes apart, times some of the
  // partner.
  struct Product {
    int64_t source_offset, stride, partner_offset, partner_channel, columns;
    std::vector<std::array<int64_t, 2>> atoms;  // The tap, or -1, and the first channel.
  };
  using Shares = std::vector<std::vector<Product>>;  // By gatherer.
  // The tables of hopper_gather_tf32.cuh, and how many warps have each share.
  struct WarpShares {
    Table shares, atoms;
    int64_t parts;
  };
  struct Registers {
    int64_t at_launch, feeder, writer, gatherer;
  };

  Problem problem;      // Its axes may have been joined.
  bool from_y = false;  // Whether the source is the convolution's y.
  bool writes = false;
  std::vector<HopperAxis> axes;
  int64_t sample_pixels = 1;  // Of the target, before any joining.
  int64_t source_slab = 0, source_block = 0, target_block = 0;
  int64_t feeders = 1, writers = 0, write_columns = 32;
  int64_t gatherers = 0;
  bool source_as_rows = true;              // Of the gatherers' products.
  int64_t atoms_each = 0, slabs_each = 0;  // Of a warp, in float32.
  int64_t stages = 0;

  bool gathers() const { return problem.op == Op::kWgrad || problem.op == Op::kBackward; }
  bool by_warps() const { return gathers() && problem.item_size() == 4; }
  // Whether the feeder passes over what it loaded, and whether it then makes dy dz.
  bool prepares() const { return rewrites() || problem.sums_bias() || !problem.prologue.empty(); }
  bool prologue_of_source() const { return dy_is_source() == (problem.prologue_of == kY); }
  int64_t prepared_bytes() const;
  bool rewrites() const { return problem.op == Op::kBackward && problem.has_activation(); }
  bool dy_is_source() const { return from_y != problem.transposed; }

  // Whether each writer's columns hold both values of a gate, if there is one.
  bool pairs_up() const {
    return problem.gate.empty() || write_columns * problem.item_size() % 128 == 0;
  }

  // In a group.
  int64_t source_channels() const;
  int64_t target_channels() const;
  int64_t partner_slab() const { return target_block % 64 || by_warps() ? 32 : 64; }
  // Products of 32 bytes that cover the source's channels.
  int64_t depth_steps() const { return ceil_div(source_channels() * problem.item_size(), 32); }
  // Elements between the weights of neighbouring source channels, or target channels.
  int64_t weight_stride(bool of_source) const;

  int64_t boxes() const;
  int64_t phases() const;
  int64_t tile_pixels() const { return axes[0].tile * axes[1].tile * axes[2].tile; }
  int64_t span_pixels() const { return axes[0].span * axes[1].span * axes[2].span; }
  int64_t tiles() const { return problem.batch * axes[0].tiles * axes[1].tiles * axes[2].tiles; }
  // Blocks that take the same tiles, each with its own channels.
  int64_t variants() const;
  // Blocks of each variant, given how many can run at once.
  int64_t workers(int64_t multiprocessors) const;
  int64_t partial_width() const;
  // The front of the workspace, where dgrad finds dz if it runs afterwards.
  int64_t dz_bytes() const;

  // Bytes that a tile loads, and that it takes up once each box is aligned for swizzling.
  int64_t source_bytes() const;
  int64_t partner_bytes() const;
  int64_t dy_bytes() const { return dy_is_source() ? source_bytes() : partner_bytes(); }
  int64_t loaded_bytes() const {
    return source_bytes() + partner_bytes() + rewrites() * dy_bytes();
  }
  int64_t stage_bytes() const;
  int64_t shared_bytes() const;
  // Of shared memory, where the writers add up their moments.
  int64_t moment_bytes() const {
    return problem.has(kMoments) * writers * 8 * write_columns * sizeof(float);
  }

  Shares shares() const;  // Empty if it gathers by warps.
  // Nothing if there are too few warps, or too little memory to add up their sums in.
  std::optional<WarpShares> warp_shares() const;
  int threads() const { return 128 * (feeders + writers + gatherers); }
  // Nothing if there are too few.
  std::optional<Registers> registers(const Shares& shares) const;

  TensorView view(bool of_source) const;
  std::string name() const;
  KernelSource source() const;

  // What streamed.cu has in common with it.
  struct Tap {
    int64_t box, offset, phase;  // The offset is within the box.
  };
  std::vector<Tap> taps() const;
  int64_t registers_at_launch() const;
  int64_t source_box_bytes() const;
  KernelSource tile_source(const std::string& file) const;

 private:
  int64_t offset_in_stage(const Tap& tap) const;
  std::vector<Product> single_slabs() const;
  int64_t operand_registers() const;
  int64_t partner_box_bytes() const;
  int64_t partner_at() const;
  int64_t saved_boxes_at() const;
  int64_t weight_bytes() const;
  int64_t channel_value_bytes() const;
};

// Whether the tensor copies and the products can take it at all.
bool suits_tensor_copies(const Problem& problem);
// Axes that a window does not cross can join the one before them, which makes tiles of one row.
std::optional<Problem> with_axes_joined(Problem problem);
// Cuts the axes into tiles of this shape. False if the tensor copies cannot load those.
bool cut_into_tiles(HopperConfig& config, std::array<int64_t, 3> shape);

// Most promising first. Empty if none fits.
std::vector<HopperConfig> hopper_configs(const Problem& problem, HopperLimits limits);

}  // namespace jcc
