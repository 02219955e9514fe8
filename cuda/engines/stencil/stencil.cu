// Depthwise and thin convolutions on the CUDA cores: fprop, dgrad, wgrad and a one-pass backward.
//
// A thread takes a tile of positions on the `target` side for a few channels, and reads the
// `source` under the tile and its halo row by row. Each source value meets each tile member by one
// tap, and that meeting serves two sums:
//
//   WRITES    target[member] += source * w[tap]          fprop; dgrad if TRANSPOSED
//   GATHERS   dw[tap]        += source * partner[member] wgrad; the partner lies on the target side
//
// The backward does both, with the source dz formed from dy as it is loaded. So is a prologue.
#include "stencil_sums.cuh"

constexpr bool BACKWARD = WRITES && GATHERS;
// A thin target sums over all channels of the source: across lanes, and over groups of lanes.
constexpr bool REDUCES = WRITES && TARGET_THIN;
constexpr int GROUP_ROUNDS = REDUCES ? LANE_GROUPS : 1;
// Blocks that gather keep to one pass; the others go through them all.
constexpr int ROUNDS = GATHERS ? 1 : PASSES * GROUP_ROUNDS;
constexpr int BLOCK_GROUPS = LANE_GROUPS / GROUP_ROUNDS;
constexpr int VARIANTS = BLOCK_GROUPS * (GATHERS ? PASSES : 1);
constexpr int ROWS = ROLLED ? 1 : H::SPAN;
// Recomputing the pre-activation takes the partner with a halo on both sides.
constexpr int PARTNER_HALO = RECOMPUTES ? W::WINDOW - 1 : 0;
constexpr int PARTNER_SPAN = W::TILE + 2 * PARTNER_HALO;

struct Tensors {
  const Element *source, *saved, *partner, *weights;
  Result *target, *kept;
  Addresses operands;
};

struct Tile {
  int sample, d, h, w;

  explicit Tile(unsigned index) {
    w = W::origin(index % W::TILES);
    h = H::origin(index / W::TILES % H::TILES);
    d = D::origin(index / (W::TILES * H::TILES) % D::TILES);
    sample = index / (W::TILES * H::TILES * D::TILES);
  }

  static constexpr int64 ROW_PITCH = int64(H::SPACING) * W::TARGET * TARGET_CHANNELS;
  static int channel(int vector) { return TARGET_THIN ? 0 : vector * TARGET_VECTOR; }
  int64 corner(int vector) const {
    int64 pixel = ((int64(sample) * D::TARGET + d) * H::TARGET + h) * W::TARGET + w;
    return pixel * TARGET_CHANNELS + channel(vector);
  }

  // The first member of a row of the tile, in a tensor on the target side.
  template <typename T>
  T* locate(T* tensor, int row, int vector) const {
    return opaque(tensor + corner(vector)) + row * ROW_PITCH;
  }
  Position position(int row, int vector, int64 offset, int later_channels = 0) const {
    return {corner(vector) + row * ROW_PITCH + offset, int64(sample) * TARGET_CHANNELS,
            channel(vector) + later_channels};
  }
  bool holds(int row, int member) const {
    return D::holds(d, 0) && H::holds(h, row) && W::holds(w, member);
  }
};

struct SourceRow {
  Raw<SOURCE_VECTOR> value[W::SPAN], saved[W::SPAN];

  void load(const Tensors& t, const Tile& tile, int vector, int depth_slot, int row_slot,
            int skipped) {
    bool inside = vector < VECTORS && D::inside(tile.d, depth_slot) && H::inside(tile.h, row_slot);
    int64 plane = int64(tile.sample) * D::SOURCE + D::base(tile.d) + D::shift(tile.d, depth_slot);
    int64 pixel = (plane * H::SOURCE + H::base(tile.h)) * W::SOURCE + W::base(tile.w, skipped);
    int64 origin = pixel * SOURCE_CHANNELS + (SOURCE_THIN ? 0 : vector * SOURCE_VECTOR);
    const Element *values = opaque(t.source + origin), *kept = opaque(t.saved + origin);
    int64 row = int64(H::shift(tile.h, row_slot)) * W::SOURCE;
#pragma unroll
    for (int slot = 0; slot < W::SPAN; ++slot) {
      if (!W::live(slot)) continue;
      int64 shift = (row + W::shift(tile.w, slot, skipped)) * SOURCE_CHANNELS;
      bool wanted = inside && W::inside(tile.w, slot, skipped);
      value[slot].load(values + shift, wanted);
      if (LOADS_SAVED) saved[slot].load(kept + shift, wanted);
    }
  }
};

struct Thread {
  Tensors t;
  int lane;
  float weight[PASS_TAPS][PAIRS];
  float bias[RECOMPUTES ? SOURCE_VECTOR : TARGET_VECTOR] = {};
  float dw[PASS_TAPS * PAIRS] = {};
  float dbias[SOURCE_VECTOR] = {};
  float moments[2 * TARGET_VECTOR] = {};
  float sum[H::TILE][W::TILE * TARGET_VECTOR];
  Raw<TARGET_VECTOR> partner[H::TILE][PARTNER_SPAN];

  void load_weights(Pass pass, int vector) {
    // All of a thread's pairs lie side by side, unless x is the thin side.
    constexpr int RUN = X_THIN ? Y_VECTOR : PAIRS;
    const Element* weights = opaque(t.weights + weight_index(pass.first_tap(), vector, 0));
#pragma unroll
    for (int tap = 0; tap < PASS_TAPS; ++tap) {
#pragma unroll
      for (int pair = 0; pair < PAIRS; pair += RUN) {
        int offset = weight_index(tap, 0, pair) - weight_index(0, 0, 0);
        load<RUN>(weights + offset, vector < VECTORS && pass.has(tap), &weight[tap][pair]);
      }
    }
  }

  void load_partner(const Tile& tile, int row, int vector) {
    const Element* first = tile.locate(t.partner, row, vector);
#pragma unroll
    for (int slot = 0; slot < PARTNER_SPAN; ++slot) {
      int member = slot - PARTNER_HALO;
      bool inside =
          RECOMPUTES ? H::holds(tile.h, row) && unsigned(tile.w + member * W::SPACING) < W::TARGET
                     : tile.holds(row, member);
      partner[row][slot].load(first + int64(member) * W::SPACING * TARGET_CHANNELS,
                              inside && vector < VECTORS);
    }
  }

  // What the backward would otherwise have had the forward pass save.
  float recompute(int row, int slot, int channel) const {
    float z = bias[channel];
#pragma unroll
    for (int tap = 0; tap < W::WINDOW; ++tap) {
      z += partner[row][slot + tap][channel] * weight[W::WINDOW - 1 - tap][channel];
    }
    return z;
  }

  void meet(const Tile& tile, Pass pass, const SourceRow& loaded, int row_slot) {
    float source[W::SPAN][SOURCE_VECTOR];
#pragma unroll
    for (int slot = 0; slot < W::SPAN; ++slot) {
      if (!W::live(slot)) continue;
#pragma unroll
      for (int i = 0; i < SOURCE_VECTOR; ++i) {
        float value = through_prologue(loaded.value[slot][i]);
        if constexpr (LOADS_SAVED) value = Steps<1>{}.gradient(0, value, loaded.saved[slot][i]);
        if constexpr (RECOMPUTES) {
          value = Steps<1>{}.gradient<HAS_BIAS>(0, value, recompute(row_slot, slot, i));
          if (!W::inside(tile.w, slot)) value = 0;
        }
        source[slot][i] = value;
      }
    }
#pragma unroll
    for (int row = 0; row < H::TILE; ++row) {
      int tap_row = ROLLED ? 0 : H::tap(row, row_slot);
      if (tap_row < 0) continue;
#pragma unroll
      for (int column = 0; column < W::WINDOW; ++column) {
#pragma unroll
        for (int member = 0; member < W::TILE; ++member) {
          int slot = W::slot(member, column), tap = tap_row * W::WINDOW + column;
          if (W::live(slot) && pass.has(column)) meet_once(source[slot], row, member, tap);
        }
      }
    }
  }

  void meet_once(const float* source, int row, int member, int tap) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      float value = source[source_of(pair)];
      if (WRITES) sum[row][member * TARGET_VECTOR + target_of(pair)] += value * weight[tap][pair];
      if (GATHERS) {
        dw[tap * PAIRS + pair] += value * partner[row][member + PARTNER_HALO][target_of(pair)];
      }
    }
    // Through this tap every source position meets exactly one member of one tile.
    if (tap == COUNTING_TAP) {
#pragma unroll
      for (int i = 0; i < SOURCE_VECTOR; ++i) dbias[i] += source[i];
    }
  }

  template <int FROM, int N>
  void write(const Tile& tile, int row, int vector, int64 offset, const Steps<N>& steps, float* z) {
    Result* target = tile.locate(t.target, row, vector) + offset;
    if constexpr (BACKWARD) {
      store<N>(target, z);
    } else {
      store_through<FROM>(steps, z, target, tile.locate(t.kept, row, vector) + offset);
    }
#pragma unroll
    for (int i = 0; i < N * MOMENTS; ++i) {
      float written = as_stored<Result>(z, N, i);
      moments[i] += written, moments[N + i] += written * written;
    }
  }

  void finish_row(const Tile& tile, int row, int vector) {
    constexpr int64 PITCH = int64(W::SPACING) * TARGET_CHANNELS;
    if constexpr (REDUCES) {
      sum_over_lanes<W::TILE * TARGET_VECTOR>(sum[row], lane, [&](int index, float z) {
        int member = index / TARGET_VECTOR, channel = index % TARGET_VECTOR;
        if (tile.sample >= BATCH || !tile.holds(row, member)) return;
        int64 offset = member * PITCH + channel;
        Steps<1> steps;
        steps.load<CHANNEL | SAMPLE | FULL>(t.operands, tile.position(row, vector, offset, channel),
                                            true);
        write<0>(tile, row, vector, offset, steps, &z);
      });
    } else {
      // All of a row's operands are asked for before the first is used.
      Steps<TARGET_VECTOR> of_tile, steps[W::TILE];
      of_tile.load<CHANNEL | SAMPLE>(t.operands, tile.position(row, vector, 0), vector < VECTORS);
#pragma unroll
      for (int member = 0; member < W::TILE; ++member) {
        steps[member] = of_tile;
        steps[member].load<FULL>(t.operands, tile.position(row, vector, member * PITCH),
                                 vector < VECTORS && tile.holds(row, member));
      }
#pragma unroll
      for (int member = 0; member < W::TILE; ++member) {
        if (vector < VECTORS && tile.holds(row, member)) {
          write<HAS_BIAS>(tile, row, vector, member * PITCH, steps[member],
                          &sum[row][member * TARGET_VECTOR]);
        }
      }
    }
  }

  // Loads run AHEAD rows before their use, to keep enough bytes in flight.
  void run_pass(const Tile& tile, Pass pass, int vector) {
    int depth_slot = D::slot(0, ROLLED ? pass.rows / H::WINDOW : pass.rows);
    int first_row = ROLLED ? H::slot(0, pass.rows % H::WINDOW) : 0;
    if (PASSES > 1 &&
        !(D::inside(tile.d, depth_slot) && (!ROLLED || H::inside(tile.h, first_row)))) {
      return;
    }
    if (WRITES && ROUNDS > 1) load_weights(pass, vector);
    SourceRow rows[ROWS];
#pragma unroll
    for (int next = 0; next < ROWS + AHEAD; ++next) {
      if (next < ROWS && (ROLLED || H::live(next))) {
        rows[next].load(t, tile, vector, depth_slot, first_row + next, pass.skipped);
      }
#pragma unroll
      for (int row = 0; row < H::TILE; ++row) {
        if (GATHERS && H::slot(row, 0) == next) load_partner(tile, row, vector);
      }
      int now = next - AHEAD;
      if (now >= 0 && (ROLLED || H::live(now))) meet(tile, pass, rows[now], now);
#pragma unroll
      for (int row = 0; row < H::TILE; ++row) {
        if (WRITES && ROUNDS == 1 && H::slot(row, PASS_ROWS - 1) == now)
          finish_row(tile, row, vector);
      }
    }
  }

  void run_tile(const Tile& tile, Pass pass, int vector) {
#pragma unroll
    for (int row = 0; row < H::TILE; ++row) {
#pragma unroll
      for (int i = 0; i < W::TILE * TARGET_VECTOR; ++i) {
        sum[row][i] = BACKWARD ? 0 : bias[i % TARGET_VECTOR];
      }
    }
    if constexpr (ROUNDS == 1) {
      run_pass(tile, pass, vector);
    } else {
#pragma unroll 1
      for (int round = 0; round < ROUNDS; ++round) {
        run_pass(tile, Pass(round % PASSES), vector + round / PASSES * LANES);
      }
#pragma unroll
      for (int row = 0; row < H::TILE; ++row) finish_row(tile, row, vector);
    }
  }
};

// The grid is VARIANTS blocks for each row of `partials`, which holds dw and then the bias
// gradient. With MOMENTS it has all the rows of the sums, and then those of the squares.
extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) void stencil(Tensors tensors,
                                                                          float* partials) {
  if (GATHERS || MOMENTS) allow_next_kernel();
  int block = blockIdx.x / VARIANTS, blocks = gridDim.x / VARIANTS;
  int first_vector = blockIdx.x % BLOCK_GROUPS * LANES;
  Pass pass(blockIdx.x % VARIANTS / BLOCK_GROUPS);
  Thread thread;
  thread.t = tensors;
  thread.lane = threadIdx.x % LANES;
  int vector = first_vector + thread.lane;

  if (WRITES && ROUNDS == 1) thread.load_weights(Pass(0), vector);
  if constexpr (HAS_BIAS && !REDUCES) {
    constexpr int N = sizeof(thread.bias) / sizeof(float);
    load_bias<N>(tensors.operands, vector * N, vector < VECTORS, thread.bias);
  }
#pragma unroll 1
  for (unsigned first = block * SLOTS; first < TILES; first += blocks * SLOTS) {
    // A thread past the last tile goes through it without channels, since shuffles need whole
    // warps.
    unsigned tile = first + threadIdx.x / LANES;
    thread.run_tile(Tile(tile), pass, TILES % SLOTS == 0 || tile < TILES ? vector : VECTORS);
  }

  if constexpr (MOMENTS) {
    sum_over_slots<2 * TARGET_VECTOR>(thread.moments, [&](int lane, int index, float total) {
      int row = index / TARGET_VECTOR * blocks + block;
      int channel = (first_vector + lane) * TARGET_VECTOR + index % TARGET_VECTOR;
      if (channel < TARGET_CHANNELS) partials[int64(row) * TARGET_CHANNELS + channel] = total;
    });
  }
  if constexpr (GATHERS) {
    constexpr int WEIGHTS = TAPS * WEIGHTS_PER_TAP;
    float* row = partials + int64(block) * (WEIGHTS + (COUNTING_TAP >= 0 ? FEATURES : 0));
    sum_over_slots<PASS_TAPS * PAIRS>(thread.dw, [&](int lane, int index, float total) {
      if (first_vector + lane >= VECTORS || !pass.has(index / PAIRS)) return;
      row[weight_index(pass.first_tap() + index / PAIRS, first_vector + lane, index % PAIRS)] =
          total;
    });
    if constexpr (COUNTING_TAP >= 0) {
      sum_over_slots<SOURCE_VECTOR>(thread.dbias, [&](int lane, int index, float total) {
        if (first_vector + lane >= (SOURCE_THIN ? 1 : VECTORS)) return;
        row[WEIGHTS + (first_vector + lane) * SOURCE_VECTOR + index] = total;
      });
    }
  }
}
