// Passes over matrices whose columns are channels. Constants: THREADS, ROWS_IN_FLIGHT, VECTOR.
//
// A thread keeps to one vector of columns. Rows are taken last to first: the end of the tensor is
// what the previous kernel left in L2, and its start is what the next one reads first.
#include "activations.cuh"

struct Place {
  int64 matrix, row_block, column, first_group;
  int lane, slot, slots;
  bool active;

  Place(int64 elements, int64 period, int lanes, int column_blocks, int row_blocks) {
    lane = threadIdx.x % lanes;
    slot = threadIdx.x / lanes;
    slots = THREADS / lanes;
    column = (int64(blockIdx.x % column_blocks) * lanes + lane) * VECTOR;
    row_block = blockIdx.x / column_blocks % row_blocks;
    matrix = blockIdx.x / column_blocks / row_blocks;
    active = slot < slots && column < period;
    first_group = (elements - 1) / (period * slots * ROWS_IN_FLIGHT) - row_block;
  }

  int64 offset(int64 group, int row, int64 period) const {
    return ((group * ROWS_IN_FLIGHT + row) * slots + slot) * period + column;
  }
};

// These kernels may write where they read, which rules out the read-only loads of elements.cuh.
struct Vector {
  static constexpr int BYTES = VECTOR * sizeof(Element);
  Words<(BYTES < 4 ? 4 : BYTES)> raw{};

  void read(const Element* from) {
    if constexpr (BYTES == 2) {
      raw.word[0] = *reinterpret_cast<const unsigned short*>(from);
    } else {
      raw = *reinterpret_cast<const decltype(raw)*>(from);
    }
  }
  Real operator[](int i) const { return Element::get(raw.word, i); }
};

extern "C" __global__ __launch_bounds__(THREADS) void epilogue(Element* values, const Element* bias,
                                                               Element* preactivation, int features,
                                                               int64 elements, int64 period,
                                                               int lanes, int column_blocks,
                                                               int row_blocks) {
  Place place(elements, period, lanes, column_blocks, row_blocks);
  if (!place.active) return;
  Vector in[ROWS_IN_FLIGHT];
#pragma unroll
  for (int row = 0; row < ROWS_IN_FLIGHT; ++row) {
    int64 at = place.offset(place.first_group, row, period);
    if (at + VECTOR <= elements) in[row].read(values + at);
  }
  Real shift[VECTOR] = {};
  int channel = unsigned(place.column) % features;
  if (bias && period == features) {
    load<VECTOR>(bias + channel, true, shift);
  } else if (bias) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) shift[i] = load_one(bias + (channel + i) % features);
  }
#pragma unroll
  for (int row = 0; row < ROWS_IN_FLIGHT; ++row) {
    int64 at = place.offset(place.first_group, row, period);
    if (at + VECTOR <= elements) {
      Real z[VECTOR], y[VECTOR];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) y[i] = Activation::apply(z[i] = in[row][i] + shift[i]);
      store<VECTOR>(values + at, y);
      if (preactivation) store<VECTOR>(preactivation + at, z);
    }
  }
  // Less than a vector may be left at the end.
  if (blockIdx.x > 0 || threadIdx.x > 0) return;
#pragma unroll 1
  for (int64 at = elements / VECTOR * VECTOR; at < elements; ++at) {
    Real z = load_one(values + at) + (bias ? load_one(bias + unsigned(at) % features) : 0);
    store_one(values + at, Activation::apply(z));
    if (preactivation) store_one(preactivation + at, z);
  }
}

// Writes dz unless the activation is the identity, and each block's column sums of it if asked.
extern "C" __global__ __launch_bounds__(THREADS) void activation_backward(
    const Element* dy, const Element* saved, Element* dz, Real* partials, int64 elements,
    int64 period, int lanes, int column_blocks, int row_blocks) {
  Place place(elements, period, lanes, column_blocks, row_blocks);
  int64 base = place.matrix * elements;
  Real sums[VECTOR] = {};
  for (int64 group = place.first_group; place.active && group >= 0; group -= row_blocks) {
    Vector gradients[ROWS_IN_FLIGHT], kept[ROWS_IN_FLIGHT];
#pragma unroll
    for (int row = 0; row < ROWS_IN_FLIGHT; ++row) {
      int64 at = place.offset(group, row, period);
      if (at + VECTOR > elements) continue;
      gradients[row].read(dy + base + at);
      if (Activation::SAVES) kept[row].read(saved + base + at);
    }
#pragma unroll
    for (int row = 0; row < ROWS_IN_FLIGHT; ++row) {
      int64 at = place.offset(group, row, period);
      if (at + VECTOR > elements) continue;
      Real out[VECTOR];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        sums[i] += out[i] = Activation::gradient(gradients[row][i], kept[row][i]);
      }
      if (Activation::SAVES) store<VECTOR>(dz + base + at, out);
    }
  }
  // Less than a vector may be left at the end. It goes to a thread that sums those columns.
  int64 rest = elements / VECTOR * VECTOR;
  if (rest < elements && place.row_block == 0 && place.slot == 0 && rest % period == place.column) {
#pragma unroll
    for (int i = 0; i < VECTOR - 1; ++i) {
      if (rest + i >= elements) continue;
      int64 at = base + rest + i;
      Real out =
          Activation::gradient(load_one(dy + at), Activation::SAVES ? load_one(saved + at) : 0);
      sums[i] += out;
      if (Activation::SAVES) store_one(dz + at, out);
    }
  }
  if (!partials) return;

  __shared__ Real shared[THREADS * VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) shared[threadIdx.x * VECTOR + i] = sums[i];
  __syncthreads();
  int64 first_column = place.column - place.lane * VECTOR;
  Real* row = partials + (place.matrix * row_blocks + place.row_block) * period + first_column;
  for (int i = threadIdx.x; i < lanes * VECTOR && first_column + i < period; i += THREADS) {
    Real total = 0;
    for (int slot = 0; slot < place.slots; ++slot) total += shared[slot * lanes * VECTOR + i];
    row[i] = total;
  }
}
