// What the jobs of hopper.cu and streamed.cu agree on: a block's tiles.
//
// A tile lies in boxes, each a line of one slab of channels for every pixel. A strided tensor
// has a box for each phase of its positions, so that within a box all strides are 1.
#pragma once

#include "hopper_intrinsics.cuh"
#include "steps.cuh"

struct Tensors {
  TensorMap source, partner, saved, dz;
  const Element* weights;
  Result *target, *kept;  // With a gate: its product, and its input.
  void* sums;  // A row of partial sums for each worker, or dw itself if there are copies.
  Addresses operands;
};

constexpr int VECTOR = 16 / sizeof(Element);
constexpr int SOURCE_LINE = SOURCE_SLAB * sizeof(Element),
              PARTNER_LINE = PARTNER_SLAB * sizeof(Element);
constexpr int SOURCE_SLABS = SOURCE_BLOCK / SOURCE_SLAB,
              PARTNER_SLABS = TARGET_BLOCK / PARTNER_SLAB;
constexpr int SOURCE_BLOCKS = (SOURCE_CHANNELS + SOURCE_BLOCK - 1) / SOURCE_BLOCK;
constexpr int TARGET_BLOCKS = (TARGET_CHANNELS + TARGET_BLOCK - 1) / TARGET_BLOCK;
constexpr int TILE_PIXELS = TILE[0] * TILE[1] * TILE[2], SPAN_PIXELS = SPAN[0] * SPAN[1] * SPAN[2];
constexpr int ALL_TILES = BATCH * TILES[0] * TILES[1] * TILES[2];
// Tiles that one worker takes in a row.
constexpr int RUN = COPIES > 1 ? ALL_TILES / COPIES : 1;

struct Place {
  int sample, at[3];
};

// Neighbouring blocks take the same or neighbouring tiles, which then come from L2.
struct Share {
  static constexpr int VARIANTS = GROUPS * SOURCE_BLOCKS * TARGET_BLOCKS;
  int target = blockIdx.x % TARGET_BLOCKS * TARGET_BLOCK;  // First channels, within the group.
  int source = blockIdx.x / TARGET_BLOCKS % SOURCE_BLOCKS * SOURCE_BLOCK;
  int group = blockIdx.x / (TARGET_BLOCKS * SOURCE_BLOCKS) % GROUPS;
  int worker = blockIdx.x / VARIANTS, workers = gridDim.x / VARIANTS;
  int tiles = (ALL_TILES / RUN - worker + workers - 1) / workers * RUN;

  Place place(unsigned i) const {
    unsigned rest = (worker + i / RUN * workers) * RUN + i % RUN;
    Place place;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      place.at[axis] = rest % TILES[axis] * TILE[axis];
      rest /= TILES[axis];
    }
    place.sample = rest;
    return place;
  }

  int weight(int tap, int source_channel, int target_channel) const {
    return group * GROUP_STRIDE + tap * TAP_STRIDE + source_channel * SOURCE_STRIDE +
           target_channel * TARGET_STRIDE;
  }
};

// One product's pixels: EIGHTS runs of eight, one below another unless the tile is a single row.
template <int EIGHTS>
struct Patch {
  static constexpr bool FLAT = TILE[1] == 1;
  static constexpr int HEIGHT = FLAT ? 1 : EIGHTS, WIDTH = FLAT ? 8 * EIGHTS : 8;
  static constexpr int ACROSS = TILE[2] / WIDTH, DOWN = TILE[1] / HEIGHT;
  static constexpr int COUNT = TILE[0] * DOWN * ACROSS;
  int at[3];

  explicit Patch(unsigned i)
      : at{int(i / ACROSS / DOWN), int(i / ACROSS % DOWN * HEIGHT), int(i % ACROSS * WIDTH)} {}

  // Its place in a box of the source, and in one of the partner.
  int in_source() const { return ((at[0] * SPAN[1] + at[1]) * SPAN[2] + at[2]) * SOURCE_LINE; }
  int in_partner() const { return ((at[0] * TILE[1] + at[1]) * TILE[2] + at[2]) * PARTNER_LINE; }

  static Matrix source(int start, int across_stride = 16) {
    return {start, SOURCE_LINE, (FLAT ? 8 : SPAN[2]) * SOURCE_LINE, across_stride};
  }
  static Matrix partner(int start) {
    return {start, PARTNER_LINE, (FLAT ? 8 : TILE[2]) * PARTNER_LINE, PARTNER_BOX_BYTES};
  }
};
