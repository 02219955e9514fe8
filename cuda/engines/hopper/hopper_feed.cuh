// The feeder of hopper.cu: keeps the stages loaded, and applies a prologue in them, or forms dz
// and sums it for the bias.
#pragma once

#include "hopper_stages.cuh"

constexpr int FEEDING = 128 * FEEDERS;  // Threads. They share the work on each tile.
constexpr int DY_AT = DY_IS_SOURCE ? 0 : PARTNER_AT;
// A float32 dy is loaded unrounded for the bias's sake, and the products would truncate it.
constexpr bool WRITES_BACK = REWRITES || (BIAS_GRAD && sizeof(Element) == 4);

// Calls visit(corner, offset in the stage) for each box of the source or of the partner.
template <bool SOURCE, typename Visit>
void for_each_box(const Share& share, const Place& place, Visit visit) {
  constexpr int SLABS = SOURCE ? SOURCE_SLABS : PARTNER_SLABS;
  int channel = SOURCE ? share.group * SOURCE_CHANNELS + share.source
                       : share.group * TARGET_CHANNELS + share.target;
#pragma unroll
  for (int i = 0; i < (SOURCE ? BOXES : PHASES) * SLABS; ++i) {
    Corner corner;
    corner.at[0] = channel + i % SLABS * (SOURCE ? SOURCE_SLAB : PARTNER_SLAB);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      corner.at[3 - axis] =
          SOURCE ? place.at[axis] * SOURCE_STEP[axis] + BOX_STARTS[i / SLABS][axis]
                 : place.at[axis] * TARGET_STEP[axis] + PHASE_STARTS[i / SLABS][axis];
    }
    corner.at[4] = place.sample;
    visit(corner, SOURCE ? i * SOURCE_BOX_BYTES : PARTNER_AT + i * PARTNER_BOX_BYTES);
  }
}

void load_tile(const Tensors& tensors, const Share& share, int tile) {
  Stage stage(tile);
  Place place = share.place(tile);
  auto loader = [&](const TensorMap& map, int shift) {
    return [&map, &stage, shift](Corner corner, int at) {
      load_box(map, corner, stage.start + shift + at, stage.landed);
    };
  };
  arrive_expecting(stage.landed, LOADED_BYTES);
  for_each_box<true>(share, place, loader(tensors.source, 0));
  if (GATHERERS > 0) for_each_box<false>(share, place, loader(tensors.partner, 0));
  if (REWRITES)
    for_each_box<DY_IS_SOURCE>(share, place, loader(tensors.saved, SAVED_BOXES_AT - DY_AT));
}

// A thread keeps to one vector of each slab's channels, and takes every LINES-th line of dy's
// boxes.
class Gradient {
  static constexpr int SLAB = DY_IS_SOURCE ? SOURCE_SLAB : PARTNER_SLAB;
  static constexpr int SLABS = DY_IS_SOURCE ? SOURCE_SLABS : PARTNER_SLABS;
  static constexpr int DY_BOXES = DY_IS_SOURCE ? BOXES : PHASES;
  static constexpr int BOX_BYTES = DY_IS_SOURCE ? SOURCE_BOX_BYTES : PARTNER_BOX_BYTES;
  static constexpr int PIXELS = DY_IS_SOURCE ? SPAN_PIXELS : TILE_PIXELS;
  static constexpr int CHANNELS = DY_IS_SOURCE ? SOURCE_CHANNELS : TARGET_CHANNELS;
  static constexpr int VECTORS = SLAB / VECTOR, LINES = FEEDING / VECTORS;
  static constexpr int PASSES = (PIXELS + LINES - 1) / LINES, AT_ONCE = 2;

  int line_ = threadIdx.x / VECTORS, vector_ = threadIdx.x % VECTORS;
  unsigned counted_[DY_BOXES] = {};  // By pass. A halo's pixels are another tile's to count.
  float sums_[SLABS][VECTOR] = {};

 public:
  Gradient() {
    if constexpr (BIAS_GRAD && DY_IS_SOURCE) {
#pragma unroll
      for (int box = 0; box < BOXES; ++box) {
#pragma unroll 1
        for (int pass = 0; pass < PASSES; ++pass) {
          unsigned pixel = line_ + pass * LINES;
          unsigned at[3] = {pixel / SPAN[2] / SPAN[1], pixel / SPAN[2] % SPAN[1], pixel % SPAN[2]};
          bool own = true;
#pragma unroll
          for (int axis = 0; axis < 3; ++axis) own &= at[axis] - OWN_STARTS[box][axis] < TILE[axis];
          counted_[box] |= unsigned(own) << pass;
        }
      }
    }
  }

  void form(int stage) {
    int line = line_ * VECTORS * 16;
    int own = stage + line + (vector_ ^ (line / 128 % VECTORS)) * 16;  // As the copies swizzle it.
#pragma unroll
    for (int box = 0; box < DY_BOXES * SLABS; ++box) {
      constexpr int WHOLE = PIXELS / LINES / AT_ONCE * AT_ONCE;
#pragma unroll 1
      for (int pass = 0; pass < WHOLE; pass += AT_ONCE) form<AT_ONCE>(own, box, pass);
#pragma unroll 1
      for (int pass = WHOLE; line_ + pass * LINES < PIXELS; ++pass) form<1>(own, box, pass);
    }
  }

  void write_sums(float* row, const Share& share) {
    constexpr int WARPS = FEEDING / 32;
    float* by_warp = shared<float>(CHANNEL_VALUES_AT);
#pragma unroll
    for (int i = 0; i < SLABS * VECTOR; ++i) {
      float sum = sums_[i / VECTOR][i % VECTOR];
#pragma unroll
      for (int apart = VECTORS; apart < 32; apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
      int channel = i / VECTOR * SLAB + vector_ * VECTOR + i % VECTOR;
      if (threadIdx.x % 32 < VECTORS) by_warp[channel * WARPS + threadIdx.x / 32] = sum;
    }
    sync_team<FEEDING>();
    int first = DY_IS_SOURCE ? share.source : share.target;
    for (int i = threadIdx.x; i < SLABS * SLAB && first + i < CHANNELS; i += FEEDING) {
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) total += by_warp[i * WARPS + warp];
      row[share.group * CHANNELS + first + i] = total;
    }
  }

 private:
  template <int COUNT>
  void form(int own, int box, int first_pass) {
    auto place = [&](int tensor, int i) {
      return shared<Words<16>>(tensor + own + box * BOX_BYTES + (first_pass + i) * FEEDING * 16);
    };
    Words<16> dy[COUNT], saved[COUNT] = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      dy[i] = *place(DY_AT, i);
      if (REWRITES) saved[i] = *place(SAVED_BOXES_AT, i);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      bool counted = BIAS_GRAD && (!DY_IS_SOURCE || counted_[box / SLABS] >> (first_pass + i) & 1);
      float dz[VECTOR];
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        dz[j] = Steps<1>{}.gradient(0, Element::get(dy[i].word, j), Element::get(saved[i].word, j));
        if (counted) sums_[box % SLABS][j] += dz[j];
        if constexpr (sizeof(Element) == 4) dz[j] = round_to_tf32(dz[j]);
      }
      if (WRITES_BACK) store<VECTOR>(reinterpret_cast<Element*>(place(DY_AT, i)), dz);
    }
  }
};

// Every element is treated alike, so the boxes' layout does not matter. Padding stays zero.
void apply_prologue(int stage) {
  constexpr int FIRST = PROLOGUE_OF_SOURCE ? 0 : PARTNER_AT,
                END = PROLOGUE_OF_SOURCE ? PARTNER_AT : SAVED_BOXES_AT;
  constexpr int PITCH = FEEDING * 16, AT_ONCE = FEEDERS > 1 ? 2 : 4;
#pragma unroll 1
  for (int at = FIRST + threadIdx.x * 16; at < END; at += AT_ONCE * PITCH) {
    Words<16> raw[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (at + i * PITCH < END) raw[i] = *shared<Words<16>>(stage + at + i * PITCH);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (at + i * PITCH >= END) continue;
      float values[VECTOR];
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        values[j] = through_prologue(Element::get(raw[i].word, j));
        if constexpr (sizeof(Element) == 4) values[j] = round_to_tf32(values[j]);
      }
      store<VECTOR>(shared<Element>(stage + at + i * PITCH), values);
    }
  }
}

void reload(const Tensors& tensors, const Share& share, int done) {
  if (done < 0 || done + STAGES >= share.tiles) return;
  Stage stage(done);
  wait(stage.freed, stage.parity);
  if (STORES_DZ) wait_for_stores<1>();
  load_tile(tensors, share, done + STAGES);
}

void feed(const Tensors& tensors, const Share& share) {
  if constexpr (PREPARES) {
    // Blocks that differ only in the other tensor's channels form the same dz.
    bool keeps = (DY_IS_SOURCE ? share.target : share.source) == 0;
    Gradient gradient;
    for (int i = 0; i < share.tiles; ++i) {
      Stage stage(i);
      wait(stage.landed, stage.parity);
      if constexpr (Prologue::COUNT > 0) apply_prologue(stage.start);
      if (WRITES_BACK || (BIAS_GRAD && keeps)) gradient.form(stage.start);
      publish_shared();
      sync_team<FEEDING>();
      if (threadIdx.x == 0) {
        arrive(stage.ready);
        if (STORES_DZ && keeps) {
          for_each_box<false>(share, share.place(i), [&](Corner corner, int at) {
            store_box(tensors.dz, corner, stage.start + at);
          });
          commit_stores();
        }
        reload(tensors, share, i - 1);
      }
      __syncwarp();
    }
    if (BIAS_GRAD && keeps) {
      gradient.write_sums(
          static_cast<float*>(tensors.sums) + int64(share.worker) * SUMS_WIDTH + WEIGHTS, share);
    }
    if (STORES_DZ && threadIdx.x == 0) wait_for_stores<0>();
  } else if (threadIdx.x == 0) {
    for (int i = 0; i < share.tiles; ++i) reload(tensors, share, i);
  }
}
