// The ways to specialise banded.cu for a problem. Needs no GPU.
#pragma once

#include "runtime/kernel.h"

namespace jcc {

// In the words of banded_planes.cuh.
struct BandedConfig {
  struct Side {
    int64_t source, target, window, pad;
  };

  Problem problem;
  bool transposed;
  int64_t batch;
  Side h, w;
  int64_t channels = 0, threads = 0, rows = 0, tiles = 0, segments = 0, part_taps = 0;

  bool writes() const { return problem.writes(); }
  bool gathers() const { return !problem.forward(); }
  bool loads_saved() const { return problem.op == Op::kBackward && problem.has(kSaved); }
  int64_t halo() const { return ceil_div(w.window - 1, 8); }
  int64_t pairs() const { return halo() / 2 + 1; }
  int64_t source_chunks() const { return (tiles + halo()) * segments; }
  int64_t parts() const { return ceil_div(h.window, part_taps); }
  // Blocks that share a run of steps, each with its own channels or taps.
  int64_t variants() const { return ceil_div(problem.channels, channels) * parts(); }
  int64_t shared_bytes() const;

  // For a card with this many multiprocessors, and the shared memory of one.
  void fit_to(int64_t multiprocessors, int64_t shared_bytes);
  int64_t resident = 0;  // Blocks on a multiprocessor, or 0 if it holds none.
  int64_t workers = 0;
  double clocks = 0;

  std::string name() const;
  KernelSource source() const;
};

// Most promising first. Empty unless the problem is 16-bit and depthwise, and has no strides.
std::vector<BandedConfig> banded_configs(const Problem& problem, int64_t multiprocessors,
                                         int64_t shared_bytes);

}  // namespace jcc
