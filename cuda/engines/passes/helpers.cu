// Small kernels that finish or prepare another's work. Constants: THREADS, TILE, MAX_TOTALS.
#include "elements.cuh"
#include "long_sum.cuh"

struct Totals {
  void* address;
  int64 wide;  // Whether they are stored as Real.

  void store(int64 at, Real total) const {
    if (wide) {
      static_cast<Real*>(address)[at] = total;
    } else {
      store_one(static_cast<Element*>(address) + at, total);
    }
  }
};
struct Destinations {
  Totals of[MAX_TOTALS];
};

// Column sums of (rows, width) matrices, in an order that depends only on the shape. A block takes
// `columns` of them, which divides THREADS. Each run of `matrices` has the next destination, as do
// the columns from `split` on.
extern "C" __global__ __launch_bounds__(THREADS) void sum_partials(const Real* partials, int rows,
                                                                   int width, int columns,
                                                                   int matrices, int split,
                                                                   Destinations to) {
  int slots = THREADS / columns, column_blocks = (width + columns - 1) / columns;
  int64 matrix = blockIdx.x / column_blocks;
  int column = blockIdx.x % column_blocks * columns + threadIdx.x % columns;
  Real total = 0;
  wait_for_previous_kernel();
  // Loads are issued a batch at a time, since their latency is most of this kernel's time.
  constexpr int BATCH = 8;
  for (int first = threadIdx.x / columns; first < rows && column < width; first += BATCH * slots) {
    Real values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      int row = first + i * slots;
      values[i] = row < rows ? partials[(matrix * rows + row) * width + column] : 0;
    }
#pragma unroll
    for (Real value : values) total += value;
  }
  __shared__ Real shared[THREADS];
  shared[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= columns || column >= width) return;
  total = long_sum(shared + threadIdx.x, slots, columns);
  int run = unsigned(matrix) / matrices + (column >= split);
  int64 at = column < split ? int64(unsigned(matrix) % matrices) * split + column : column - split;
#pragma unroll
  for (int i = 0; i < MAX_TOTALS; ++i) {
    if (i == run) to.of[i].store(at, total);
  }
}

// Each (rows, columns) matrix to (columns, rows). A block moves one tile.
extern "C" __global__ __launch_bounds__(THREADS) void transpose(const Element* from, Element* to,
                                                                int64 rows, int64 columns) {
  __shared__ Element tile[TILE][TILE + 1];
  unsigned across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE;
  int64 start = blockIdx.x / across / down * rows * columns;
  int64 top = blockIdx.x / across % down * TILE, left = blockIdx.x % across * TILE;
  int lane = threadIdx.x % TILE;
  for (int i = threadIdx.x / TILE; i < TILE; i += THREADS / TILE) {
    if (top + i < rows && left + lane < columns) {
      tile[i][lane] = from[start + (top + i) * columns + left + lane];
    }
  }
  __syncthreads();
  for (int i = threadIdx.x / TILE; i < TILE; i += THREADS / TILE) {
    if (left + i < columns && top + lane < rows) {
      to[start + (left + i) * rows + top + lane] = tile[lane][i];
    }
  }
}

// (rows, columns, vectors) to (columns, rows, vectors).
extern "C" __global__ __launch_bounds__(THREADS) void transpose_lines(const Words<16>* from,
                                                                      Words<16>* to, int rows,
                                                                      int columns, int vectors) {
  unsigned at = blockIdx.x * THREADS + threadIdx.x, line = at / vectors;
  if (line / rows < columns)
    to[at] = from[(line % rows * columns + line / rows) * vectors + at % vectors];
}
