// Steps as a pass of their own, over matrices whose columns are channels. A matrix has one row of
// each operand that is not full. Constants: THREADS, ROWS_IN_FLIGHT, VECTOR, READS_DY, WRITES_DZ,
// and the type SAVED_TYPE.
//
// A thread keeps to one vector of columns. Rows are taken last to first: the end of the tensor is
// what the previous kernel left in L2, and its start is what the next one reads first.
#include "long_sum.cuh"
#include "steps.cuh"

// As RowLayout::Grid in pointwise.h.
struct Grid {
  int64 elements, period;
  int features, lanes, column_blocks, row_blocks;
};

struct Place {
  const Grid& grid;
  int64 matrix, row_block, column, first_group;
  int lane, slot, slots;
  bool active;

  explicit Place(const Grid& grid) : grid(grid) {
    lane = threadIdx.x % grid.lanes;
    slot = threadIdx.x / grid.lanes;
    slots = THREADS / grid.lanes;
    column = (int64(blockIdx.x % grid.column_blocks) * grid.lanes + lane) * VECTOR;
    row_block = blockIdx.x / grid.column_blocks % grid.row_blocks;
    matrix = blockIdx.x / grid.column_blocks / grid.row_blocks;
    active = slot < slots && column < grid.period;
    first_group = (grid.elements - 1) / (grid.period * slots * ROWS_IN_FLIGHT) - row_block;
  }

  // In the whole tensor.
  int64 offset(int64 group, int row) const {
    return matrix * grid.elements + ((group * ROWS_IN_FLIGHT + row) * slots + slot) * grid.period +
           column;
  }
  bool holds(int64 at) const { return at + VECTOR <= (matrix + 1) * grid.elements; }

  // Less than a vector may be left at the end of a lone matrix. It goes to a thread that has those
  // columns.
  int64 rest() const { return grid.elements / VECTOR * VECTOR; }
  bool takes_rest() const {
    return rest() < grid.elements && row_block == 0 && slot == 0 && rest() % grid.period == column;
  }

  Steps<VECTOR> steps_of_columns(const Addresses& operands) const {
    Steps<VECTOR> steps;
    Position at{0, matrix * grid.features, int(unsigned(column) % grid.features)};
    steps.load<CHANNEL | SAMPLE>(operands, at, active,
                                 grid.period > grid.features ? grid.features : 0);
    return steps;
  }
  Steps<1> steps_of_rest(const Addresses& operands, int i) const {
    Steps<1> steps;
    Position at{rest() + i, 0, int(unsigned(column + i) % grid.features)};
    steps.load<CHANNEL | SAMPLE | FULL>(operands, at, true);
    return steps;
  }
};

#ifndef BACKWARD

// `to` may be `from`.
extern "C" __global__ __launch_bounds__(THREADS) void pass(Grid grid, const Result* from,
                                                           Result* to, Result* saved,
                                                           Addresses operands) {
  Place place(grid);
  if (!place.active) return;
  Raw<VECTOR, Result> in[ROWS_IN_FLIGHT];
#pragma unroll
  for (int row = 0; row < ROWS_IN_FLIGHT; ++row) {
    int64 at = place.offset(place.first_group, row);
    if (place.holds(at)) in[row].read(from + at);
  }
  Steps<VECTOR> of_columns = place.steps_of_columns(operands), steps[ROWS_IN_FLIGHT];
#pragma unroll
  for (int row = 0; row < ROWS_IN_FLIGHT; ++row) {
    int64 at = place.offset(place.first_group, row);
    steps[row] = of_columns;
    steps[row].load<FULL>(operands, {at}, place.holds(at));
  }
#pragma unroll
  for (int row = 0; row < ROWS_IN_FLIGHT; ++row) {
    int64 at = place.offset(place.first_group, row);
    if (!place.holds(at)) continue;
    Real z[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) z[i] = in[row][i];
    store_through<0>(steps[row], z, to + at, saved + at);
  }
  if (!place.takes_rest()) return;
#pragma unroll 1
  for (int64 at = place.rest(); at < grid.elements; ++at) {
    Raw<1, Result> one;
    one.read(from + at);
    Real z = one[0];
    store_through<0>(place.steps_of_rest(operands, at - place.rest()), &z, to + at, saved + at);
  }
}

#else

constexpr int STEPS = Epilogue::COUNT > 0 ? Epilogue::COUNT : 1;

template <typename OneStep>
constexpr bool SUMMED = OneStep::Gradient::EXTENT & (CHANNEL | SAMPLE);

// dz may be `saved`. `partials` gets each block's column sums, for one summed gradient after
// another. Without dy, it is 1 everywhere: the gradient of a last scale is then the values' sum.
struct Tensors {
  const Result* dy;
  const SAVED_TYPE* saved;
  Element* dz;
  Real* partials;
  Addresses operands, gradients;
};

template <int N>
struct Piece {
  Raw<N, Result> dy;
  Raw<N, SAVED_TYPE> saved{};
  Steps<N> steps;

  void read(const Tensors& t, int64 at) {
    if (READS_DY) dy.read(t.dy + at);
    if (SAVED_AT >= 0) saved.read(t.saved + at);
  }

  void finish(const Tensors& t, int64 at, Real (&sums)[STEPS][VECTOR], int first = 0) const {
    Real dz[N], terms[STEPS][N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Real of_operands[STEPS] = {};
      dz[i] = steps.gradient(i, READS_DY ? dy[i] : 1, saved[i], of_operands);
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        sums[step][first + i] += terms[step][i] = of_operands[step];
    }
    if (WRITES_DZ) store<N>(t.dz + at, dz);
    Steps<N>::for_each_step([&](auto step, int index) {
      using Gradient = typename decltype(step)::Gradient;
      if constexpr (Gradient::EXTENT == FULL)
        store<N>(static_cast<typename Gradient::Type*>(t.gradients.of[index]) + at, terms[index]);
    });
  }
};

void write_column_sums(const Place& place, const Real* sums, Real* partials) {
  __shared__ Real shared[THREADS * VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) shared[threadIdx.x * VECTOR + i] = sums[i];
  __syncthreads();
  const Grid& grid = place.grid;
  int64 first_column = place.column - place.lane * VECTOR;
  Real* row = partials + (place.matrix * grid.row_blocks + place.row_block) * grid.period;
  int width = grid.lanes * VECTOR;
  for (int i = threadIdx.x; i < width && first_column + i < grid.period; i += THREADS)
    row[first_column + i] = long_sum(shared + i, place.slots, width);
  __syncthreads();
}

extern "C" __global__ __launch_bounds__(THREADS) void pass(Grid grid, Tensors t) {
  Place place(grid);
  Real sums[STEPS][VECTOR] = {};
  Steps<VECTOR> of_columns = place.steps_of_columns(t.operands);
  for (int64 group = place.first_group; place.active && group >= 0; group -= grid.row_blocks) {
    Piece<VECTOR> pieces[ROWS_IN_FLIGHT];
#pragma unroll
    for (int row = 0; row < ROWS_IN_FLIGHT; ++row) {
      int64 at = place.offset(group, row);
      if (place.holds(at)) pieces[row].read(t, at);
      pieces[row].steps = of_columns;
      pieces[row].steps.load<FULL>(t.operands, {at}, place.holds(at));
    }
#pragma unroll
    for (int row = 0; row < ROWS_IN_FLIGHT; ++row) {
      int64 at = place.offset(group, row);
      if (place.holds(at)) pieces[row].finish(t, at, sums);
    }
  }
  if (place.takes_rest()) {
#pragma unroll
    for (int i = 0; i < VECTOR - 1; ++i) {
      if (place.rest() + i >= grid.elements) continue;
      Piece<1> one;
      one.read(t, place.rest() + i);
      one.steps = place.steps_of_rest(t.operands, i);
      one.finish(t, place.rest() + i, sums, i);
    }
  }
  Real* partials = t.partials;
  Steps<VECTOR>::for_each_step([&](auto step, int index) {
    if constexpr (SUMMED<decltype(step)>) {
      allow_next_kernel();
      write_column_sums(place, sums[index], partials);
      partials += gridDim.x / grid.column_blocks * grid.period;
    }
  });
}

#endif
