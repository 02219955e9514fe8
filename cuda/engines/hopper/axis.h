// One spatial axis as hopper.cu sees it.
#pragma once

#include <algorithm>
#include <set>

#include "problem/problem.h"

namespace jcc {

// x is taken as `stride` interleaved phases. Tiles cut the positions of y, which are also those
// within a phase, and each tap joins y to one phase at a fixed shift.
struct HopperAxis {
  struct Box {
    int64_t start;  // In the source, from the tile's corner.
    int64_t own;    // Where in it the tile's own positions start, or a place outside it.
  };
  struct Tap {
    int64_t box, offset, target_phase;
  };

  int64_t source_size, target_size, source_step, target_step, tile, span, tiles;
  std::vector<Box> boxes;
  std::vector<Tap> taps;

  // If it `covers_source`, each position of the source is the own one of exactly one tile.
  HopperAxis(const Axis& axis, bool from_y, int64_t tile, bool covers_source)
      : source_size(from_y ? axis.y : axis.x),
        target_size(from_y ? axis.x : axis.y),
        source_step(from_y ? 1 : axis.stride),
        target_step(from_y ? axis.stride : 1),
        tile(tile) {
    int64_t positions = ceil_div(target_size, target_step);
    if (covers_source) positions = std::max(positions, ceil_div(source_size, source_step));
    tiles = ceil_div(positions, tile);

    struct Meeting {
      int64_t source_phase, shift, target_phase;
    };
    std::vector<Meeting> meetings;
    std::vector<std::set<int64_t>> shifts(source_step);
    for (int64_t k = 0; k < axis.window; ++k) {
      int64_t at = k * axis.dilation - axis.pad_low;
      int64_t phase = (at % axis.stride + axis.stride) % axis.stride;
      int64_t shift = (at - phase) / axis.stride;
      meetings.push_back(from_y ? Meeting{0, -shift, phase} : Meeting{phase, shift, 0});
      shifts[meetings.back().source_phase].insert(meetings.back().shift);
    }
    int64_t halo = 0, phases = 0, distinct = 0;
    for (std::set<int64_t>& of_phase : shifts) {
      if (covers_source) of_phase.insert(0);
      if (of_phase.empty()) continue;
      halo = std::max(halo, *of_phase.rbegin() - *of_phase.begin());
      ++phases, distinct += of_phase.size();
    }
    // Far-apart taps load less with a box each than with one around them all.
    bool apart = distinct * tile < phases * (tile + halo);
    span = tile + (apart ? 0 : halo);

    taps.resize(axis.window);
    for (int64_t phase = 0; phase < source_step; ++phase) {
      for (int64_t first : shifts[phase]) {
        for (int64_t k = 0; k < axis.window; ++k) {
          auto [source_phase, shift, target_phase] = meetings[k];
          if (source_phase != phase || (apart && shift != first)) continue;
          taps[k] = {int64_t(boxes.size()), shift - first, target_phase};
        }
        boxes.push_back({first * source_step + phase, apart && first != 0 ? span : -first});
        if (!apart) break;
      }
    }
  }
};

}  // namespace jcc
