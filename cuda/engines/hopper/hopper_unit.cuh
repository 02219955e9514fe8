// The sums of fprop or dgrad that one warpgroup holds, with pixels as a product's rows.
#pragma once

#include "hopper_tiles.cuh"

constexpr int PASSES = TARGET_BLOCK / WRITE_COLUMNS;
using Strip = Patch<8>;

constexpr int QUAD = 4 * VECTOR;  // Channels that four neighbouring threads store together.

// Columns are so ordered that the sums which a thread ends up with are whole vectors of channels.
int channel_of_column(int column) {
  int within = column % QUAD;
  return column - within + within % 8 / 2 * VECTOR + within / 8 * 2 + within % 2;
}
// With a gate, its vectors then come from each half of the channels in turn.
constexpr int GATE_WIDTH = TARGET_CHANNELS / 2;
int paired(int channel) {
  if constexpr (!GATED) return channel;
  return channel / (2 * QUAD) * QUAD + channel % QUAD + channel / QUAD % 2 * GATE_WIDTH;
}
int sum_index(int vector, int half, int i) {
  return (vector * VECTOR + i) / 2 * 4 + half * 2 + i % 2;
}

// Products read a block's weights as (tap, one of VECTORS of source channels, column), with zeros
// beyond the last channels. This stores vector i of those.
template <int VECTORS>
void arrange_weights(const Element* weights, const Share& share, unsigned i, Element* to) {
  int target = share.target + channel_of_column(i % TARGET_BLOCK);
  int source = i / TARGET_BLOCK % VECTORS * VECTOR;
  bool real = target < TARGET_CHANNELS && source < SOURCE_CHANNELS;
  const Element* from = weights + share.weight(i / TARGET_BLOCK / VECTORS, source, paired(target));
  float values[VECTOR];
  constexpr int TOGETHER = SOURCE_STRIDE == 1 ? VECTOR : 1;
#pragma unroll
  for (int j = 0; j < VECTOR; j += TOGETHER)
    load<TOGETHER>(from + j * SOURCE_STRIDE, real, values + j);
  if constexpr (sizeof(Element) == 4) {
#pragma unroll
    for (float& value : values) value = round_to_tf32(value);
  }
  store<VECTOR>(to, values);
}

Matrix arranged_weights(int start) { return {start, 16, 128, TARGET_BLOCK * 16}; }

// Keeps the compiler from putting off a load until its use.
void hold(unsigned& word) {
  float held[1] = {__uint_as_float(word)};
  pin(held);
  word = __float_as_uint(held[0]);
}

// 64 pixels of one phase, and WRITE_COLUMNS of their channels.
struct Unit {
  static constexpr int VECTORS = WRITE_COLUMNS / 4 / VECTOR;  // Of a thread, for each pixel.
  Strip strip;
  int phase, first_column;
  float sums[WRITE_COLUMNS / 2];

  int channel(int vector) const { return first_column + (4 * vector + threadIdx.x % 4) * VECTOR; }
  float sum(int half, int vector, int i) const { return sums[sum_index(vector, half, i)]; }

  // Stores a vector through the steps. With MOMENTS, the sums become the values as written.
  template <int FROM, typename L>
  void store_vector(const Tensors& tensors, const Steps<VECTOR, L>& steps, int half, int vector,
                    Position at, bool wanted) {
    float z[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) z[i] = sum(half, vector, i);
    if constexpr (GATED) return store_gated<FROM>(tensors, steps, z, half, vector, at, wanted);
    store_through<FROM>(steps, z, tensors.target + at.element, tensors.kept + at.element, wanted);
#pragma unroll
    for (int i = 0; i < VECTOR * MOMENTS; ++i)
      sums[sum_index(vector, half, i)] = wanted ? as_stored<Result>(z, VECTOR, i) : 0;
  }

  // The first vector of a pair waits in the sums for the second.
  template <int FROM, typename L>
  void store_gated(const Tensors& tensors, const Steps<VECTOR, L>& steps, float* z, int half,
                   int vector, Position at, bool wanted) {
    float unused;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      sums[sum_index(vector, half, i)] = z[i] = steps.template apply<FROM>(i, z[i], unused);
    if (KEEPS && wanted) store<VECTOR>(tensors.kept + at.element, z);
    if (vector % 2 == 0) return;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) z[i] = gate(Gate{}, sum(half, vector - 1, i), z[i]);
    if (wanted) store<VECTOR>(tensors.target + (at.element + at.channel) / 2 - GATE_WIDTH, z);
  }

  // Calls visit(vector, position, whether it is in the tensor) for one of a thread's two pixels.
  template <typename Visit>
  void for_each_vector_of(int half, const Share& share, const Place& place, Visit visit) const {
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
    int first = share.group * TARGET_CHANNELS + paired(share.target + channel(0));
    unsigned element = pixel * WIDTH + first, sample_start = pixel / SAMPLE_PIXELS * WIDTH;
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      bool real =
          TARGET_CHANNELS % TARGET_BLOCK == 0 || share.target + channel(vector) < TARGET_CHANNELS;
      int later = paired(vector * QUAD);
      visit(vector, Position{int64(element) + later, sample_start, first + later}, inside && real);
    }
  }

  // The same for both, as visit(half, ...).
  template <typename Visit>
  void for_each_vector(const Share& share, const Place& place, Visit visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for_each_vector_of(half, share, place, [&](int vector, Position at, bool wanted) {
        visit(half, vector, at, wanted);
      });
    }
  }
};
