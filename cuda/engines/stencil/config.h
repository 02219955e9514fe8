// The ways to specialise stencil.cu for a problem. Needs no GPU.
#pragma once

#include "runtime/kernel.h"

namespace jcc {

// As the Axis template of stencil_shape.cuh.
struct StencilAxis {
  StencilAxis() = default;
  StencilAxis(const Axis& axis, bool transposed, int64_t tile);

  int64_t source, target, window, step, upsample, dilation, pad, tile, spacing, unit;

  int64_t tiles() const { return ceil_div(target, tile * spacing) * spacing; }
  int64_t span() const {
    return ((tile - 1) * spacing * step + (window - 1) * dilation) / unit + 1;
  }
  // Source positions that a tile reads, and its (member, tap) pairs that meet one.
  double loads() const;
  double meetings() const;
  // A tap through which every source position meets one tile member, or -1.
  int64_t counting_tap() const;
};

struct StencilConfig {
  Problem problem;
  bool transposed, x_thin, y_thin, rolled;
  int64_t x_vector, y_vector, lanes, slots, ahead;
  std::array<StencilAxis, 3> axes;

  bool backward() const { return problem.op == Op::kBackward; }
  int source_tensors() const { return backward() && problem.has(kSaved) ? 2 : 1; }
  int64_t source_vector() const { return transposed ? y_vector : x_vector; }
  int64_t target_vector() const { return transposed ? x_vector : y_vector; }
  double products_per_pass() const;
  bool writes() const { return problem.writes(); }
  bool gathers() const { return problem.op == Op::kWgrad || problem.op == Op::kBackward; }
  bool reduces() const { return writes() && (transposed ? x_thin : y_thin); }
  int64_t vectors() const;
  int64_t pairs() const { return x_thin || y_thin ? x_vector * y_vector : y_vector; }
  // The last axis has the window of one segment of a row.
  int64_t segments() const { return ceil_div(problem.axes[2].window, axes[2].window); }
  int64_t passes() const { return axes[0].window * (rolled ? axes[1].window : 1) * segments(); }
  int64_t tiles() const;
  int threads() const { return lanes * slots; }
  // Blocks that share a set of tiles, each with its own channels or taps.
  int64_t variants() const;

  // Estimates that rank the configurations; the tuner times the best few.
  double registers() const;
  double cost() const;
  int64_t min_blocks() const;  // On a multiprocessor, which bounds the registers.

  std::string name() const;
  KernelSource source() const;
};

// The `count` configurations to time, best first.
std::vector<StencilConfig> varied_best(std::vector<StencilConfig> all, size_t count);

// Most promising first. Empty unless the problem is depthwise or thin.
std::vector<StencilConfig> stencil_configs(const Problem& problem);

}  // namespace jcc
