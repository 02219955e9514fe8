// Small kernels that finish or prepare another's work. Constants: THREADS, SUM_COLUMNS, TILE.
#include "elements.cuh"

// Column sums of (rows, width) matrices, in an order that depends only on the shape.
extern "C" __global__ __launch_bounds__(THREADS) void sum_partials(const Real* partials, int rows,
                                                                   int width, int split,
                                                                   Element* head, Element* tail) {
  constexpr int SLOTS = THREADS / SUM_COLUMNS;
  int column_blocks = (width + SUM_COLUMNS - 1) / SUM_COLUMNS;
  int64 matrix = blockIdx.x / column_blocks;
  int column = blockIdx.x % column_blocks * SUM_COLUMNS + threadIdx.x % SUM_COLUMNS;
  Real total = 0;
  if (column < width) {
#pragma unroll 8
    for (int row = threadIdx.x / SUM_COLUMNS; row < rows; row += SLOTS) {
      total += partials[(matrix * rows + row) * width + column];
    }
  }
  __shared__ Real shared[THREADS];
  shared[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= SUM_COLUMNS || column >= width) return;
#pragma unroll
  for (int slot = 1; slot < SLOTS; ++slot) total += shared[slot * SUM_COLUMNS + threadIdx.x];
  store_one(column < split ? head + matrix * split + column : tail + (column - split), total);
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
