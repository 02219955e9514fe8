// The writers of hopper.cu: fprop or dgrad, with pixels as a product's rows.
#pragma once

#include "hopper_tiles.cuh"

constexpr int DEPTH_STEPS = (SOURCE_CHANNELS * sizeof(Element) + 31) / 32;
constexpr int WEIGHT_VECTORS = 2 * DEPTH_STEPS;  // For each tap and target channel.
constexpr int PASSES = TARGET_BLOCK / WRITE_COLUMNS;
constexpr bool PULLS_BACK_PROLOGUE = GATHERERS > 0 && Prologue::COUNT > 0;
using Strip = Patch<8>;

// Columns are so ordered that the sums which a thread ends up with are whole vectors of channels.
int channel_of_column(int column) {
  int within = column % (4 * VECTOR);
  return column - within + within % 8 / 2 * VECTOR + within / 8 * 2 + within % 2;
}
int sum_index(int vector, int half, int i) {
  return (vector * VECTOR + i) / 2 * 4 + half * 2 + i % 2;
}

// As (tap, vector of source channels, column), with zeros beyond the last channels.
void stage_weights(const Tensors& tensors, const Share& share) {
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < TAPS * WEIGHT_VECTORS * TARGET_BLOCK; i += THREADS) {
    int target = share.target + channel_of_column(i % TARGET_BLOCK);
    int source = i / TARGET_BLOCK % WEIGHT_VECTORS * VECTOR;
    bool real = target < TARGET_CHANNELS && source < SOURCE_CHANNELS;
    const Element* from =
        tensors.weights + share.weight(i / TARGET_BLOCK / WEIGHT_VECTORS, source, target);
    float values[VECTOR];
    constexpr int TOGETHER = SOURCE_STRIDE == 1 ? VECTOR : 1;
#pragma unroll
    for (int j = 0; j < VECTOR; j += TOGETHER)
      load<TOGETHER>(from + j * SOURCE_STRIDE, real, values + j);
    if constexpr (sizeof(Element) == 4) {
#pragma unroll
      for (float& value : values) value = round_to_tf32(value);
    }
    store<VECTOR>(shared<Element>(WEIGHTS_AT + i * 16), values);
  }
  for (int i = threadIdx.x; BIAS && i < TARGET_BLOCK; i += THREADS) {
    load_bias<1>(tensors.operands, share.group * TARGET_CHANNELS + share.target + i,
                 share.target + i < TARGET_CHANNELS, shared<float>(CHANNEL_VALUES_AT) + i);
  }
  publish_shared();
}

// What one warpgroup does at a time: 64 pixels of one phase, and WRITE_COLUMNS of their channels.
struct Unit {
  static constexpr int COUNT = Strip::COUNT * PASSES * PHASES;
  static constexpr int VECTORS = WRITE_COLUMNS / 4 / VECTOR;  // Of a thread, for each pixel.
  Strip strip;
  int phase, first_column;
  float sums[WRITE_COLUMNS / 2];
  Steps<VECTOR> steps[2][VECTORS];
  Raw<VECTOR> inputs[2][VECTORS];

  explicit Unit(unsigned i)
      : strip(i / PASSES / PHASES),
        phase(i / PASSES % PHASES),
        first_column(i % PASSES * WRITE_COLUMNS) {
#pragma unroll
    for (int j = 0; j < VECTORS * VECTOR; ++j) {
      float bias = BIAS ? shared<float>(CHANNEL_VALUES_AT)[channel(j / VECTOR) + j % VECTOR] : 0;
      sums[sum_index(j / VECTOR, 0, j % VECTOR)] = sums[sum_index(j / VECTOR, 1, j % VECTOR)] =
          bias;
    }
  }

  int channel(int vector) const { return first_column + (4 * vector + threadIdx.x % 4) * VECTOR; }

  template <int PHASE = 0>
  void convolve(int stage) {
    if constexpr (PHASE + 1 < PHASES) {
      if (phase != PHASE) return convolve<PHASE + 1>(stage);
    }
    Matrix source = Strip::source(stage + strip.in_source());
    Matrix weights{WEIGHTS_AT + first_column * 16, 16, 128, TARGET_BLOCK * 16};
    pin(sums);
    begin_products();
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      if (TAP_PHASES[tap] != PHASE) continue;
#pragma unroll
      for (int step = 0; step < DEPTH_STEPS; ++step) {
        int depth = step * 32 / SOURCE_LINE * SOURCE_BOX_BYTES + step * 32 % SOURCE_LINE;
        multiply<false, WRITE_COLUMNS>(
            sums, source.shifted(TAP_OFFSETS[tap] + depth),
            weights.shifted((tap * WEIGHT_VECTORS + 2 * step) * TARGET_BLOCK * 16));
      }
    }
    finish_products();
    pin(sums);
  }

  // Calls visit(half, vector, position, whether it is in the tensor) for each of a thread's
  // vectors.
  template <typename Visit>
  void for_each_vector(const Share& share, const Place& place, Visit visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int eight = threadIdx.x % 128 / 32 * 2 + half, column = threadIdx.x % 32 / 4;
      int within[3] = {0, Strip::FLAT ? 0 : eight, column + (Strip::FLAT ? 8 * eight : 0)};
      unsigned pixel = place.sample;
      bool inside = true;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        int at = (place.at[axis] + strip.at[axis] + within[axis]) * TARGET_STEP[axis] +
                 PHASE_STARTS[phase][axis];
        inside &= at < TARGET_SIZE[axis];
        pixel = pixel * TARGET_SIZE[axis] + at;
      }
      constexpr int WIDTH = GROUPS * TARGET_CHANNELS;
      int first = share.group * TARGET_CHANNELS + share.target + channel(0);
      unsigned element = pixel * WIDTH + first, sample_start = pixel / SAMPLE_PIXELS * WIDTH;
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        bool real =
            TARGET_CHANNELS % TARGET_BLOCK == 0 || share.target + channel(vector) < TARGET_CHANNELS;
        int later = vector * 4 * VECTOR;
        visit(half, vector, Position{int64(element) + later, sample_start, first + later},
              inside && real);
      }
    }
  }

  // Full operands come from memory while the products run.
  void request_operands(const Tensors& tensors, const Share& share, const Place& place) {
    auto hold = [](unsigned& word) {
      float held[1] = {__uint_as_float(word)};
      pin(held);
      word = __float_as_uint(held[0]);
    };
    for_each_vector(share, place, [&](int half, int vector, Position at, bool wanted) {
      steps[half][vector].load<FULL>(tensors.operands, at, wanted);
      steps[half][vector].for_each_full_word(hold);
      if constexpr (PULLS_BACK_PROLOGUE) {
        inputs[half][vector].load(tensors.input + at.element, wanted);
        inputs[half][vector].for_each_word(hold);
      }
    });
  }

  void write(const Tensors& tensors, const Share& share, const Place& place) {
    for_each_vector(share, place, [&](int half, int vector, Position at, bool wanted) {
      float z[VECTOR];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        z[i] = sums[sum_index(vector, half, i)];
        if constexpr (PULLS_BACK_PROLOGUE)
          z[i] = Steps<1, Prologue>{}.gradient<0>(0, z[i], inputs[half][vector][i]);
      }
      if constexpr (GATHERERS > 0) {
        if (wanted) store<VECTOR>(tensors.target + at.element, z);
      } else {
        steps[half][vector].load<CHANNEL | SAMPLE>(tensors.operands, at, wanted);
        store_through<BIAS>(steps[half][vector], z, tensors.target + at.element,
                            tensors.kept + at.element, wanted);
      }
    });
  }
};

// Units go to the writers in turn, carrying on from one tile to the next.
void write(const Tensors& tensors, const Share& share, int next) {
  for (int i = 0; i < share.tiles; ++i, next -= Unit::COUNT) {
    Stage stage(i);
    wait(stage.ready, stage.parity);
    if (next >= Unit::COUNT) stage.release();
#pragma unroll 1
    for (; next < Unit::COUNT; next += WRITERS) {
      Unit unit(next);
      unit.request_operands(tensors, share, share.place(i));
      unit.convolve(stage.start);
      if (next + WRITERS >= Unit::COUNT) stage.release();
      unit.write(tensors, share, share.place(i));
    }
  }
}
