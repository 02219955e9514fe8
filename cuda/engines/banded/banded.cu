// Large depthwise windows on the tensor cores: fprop, dgrad, wgrad and a one-pass backward.
//
// A block goes down the rows for a few channels, and a warp takes one channel at a time. Chunks of
// the source are the rows of its products, so each is read once for all the rows of the window:
//
//   WRITES    target chunk += source chunks * a row of the window, as a banded matrix
//   GATHERS   square       += source chunks, transposed * partner chunk; its diagonals sum to dw
#include "banded_moving.cuh"

constexpr int WARPS = THREADS / 32, WARP_CHANNELS = BLOCK_CHANNELS / WARPS;
constexpr int PAIRS =
    HALO / 2 + 1;  // Of the chunks that a tile reads. The last may be half a pair.

using Squares = float[PART_TAPS][PAIRS][4];

// The chunks from `chunk` on, in one row of the window's reach. A product's spare rows repeat one.
template <bool TRANSPOSES, int DEPTH>
void load_source(int oldest, int row, int channel, int chunk, unsigned* words) {
  int lane = threadIdx.x % 32, tile = lane % 16 < USED ? lane % 16 : 0;
  int pixel = (tile + (chunk + lane / 16 % DEPTH) * SEGMENTS) * 8;
  load_matrices<TRANSPOSES, 2 * DEPTH>(Source::at(in_ring(oldest + row), channel, pixel), words);
}

template <int DEPTH>
void add_bands(int oldest, int channel, int chunk, float (&sums)[ROWS][4]) {
  int lane = threadIdx.x % 32;
  unsigned bands[H_WINDOW][DEPTH];
#pragma unroll
  for (int row = 0; row < Source::ROWS; ++row) {
    unsigned source[2 * DEPTH];
    load_source<false, DEPTH>(oldest, row, channel, chunk, source);
#pragma unroll
    for (int i = 0; i < DEPTH * (row < H_WINDOW); ++i) {
      int tap = 8 * (chunk + i) + lane % 4 * 2 - lane / 4;
      bands[row][i] = *shared<unsigned>(band_at(channel, row, tap));
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (unsigned(row - i) < H_WINDOW) multiply_matrices<DEPTH>(sums[i], source, bands[row - i]);
    }
  }
}

void convolve(int oldest, int channel) {
  float sums[ROWS][4] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < HALO; chunk += 2) add_bands<2>(oldest, channel, chunk, sums);
  if (HALO % 2 == 0) add_bands<1>(oldest, channel, HALO, sums);
#pragma unroll
  for (int i = 0; i < 2 * ROWS; ++i) {
    const float* two = sums[i / 2] + i % 2 * 2;
    *shared<Words<8>>(Sums::at(i / 2, channel, i % 2 * 64 + threadIdx.x % 32 * 2)) = {
        __float_as_uint(two[0]), __float_as_uint(two[1])};
  }
}

void gather(int oldest, int channel, Squares& squares) {
  unsigned partner[ROWS][2];
#pragma unroll
  for (int row = 0; row < Source::ROWS; ++row) {
    if (row < ROWS)
      load_matrices<true, 2>(Partner::at(row, channel, threadIdx.x % 16 * 8), partner[row]);
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      unsigned words[4] = {};
      if (2 * pair < HALO) {
        load_source<true, 2>(oldest, row, channel, 2 * pair, words);
      } else {
        load_source<true, 1>(oldest, row, channel, HALO, words);
      }
      unsigned source[4] = {words[0], words[2], words[1], words[3]};
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        if (unsigned(row - i) < PART_TAPS)
          multiply_matrices<2>(squares[row - i][pair], source, partner[i]);
      }
    }
  }
}

void sum_diagonals(const Share& share, int channel, const Squares& squares, float* dw) {
  int lane = threadIdx.x % 32, scratch = threadIdx.x / 32 * PAIRS * 128;
  auto entry = [&](int i) -> float& { return *shared<float>(4 * (scratch + i)); };
#pragma unroll
  for (int part_row = 0; part_row < PART_TAPS; ++part_row) {
#pragma unroll
    for (int i = 0; i < 4 * PAIRS; ++i)
      entry(i / 2 * 64 + lane * 2 + i % 2) = squares[part_row][i / 4][i % 4];
    __syncwarp();
    int row = share.tap_row + part_row;
#pragma unroll 1
    for (int tap = lane; tap < W_WINDOW && row < H_WINDOW; tap += 32) {
      float total = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) total += entry((tap + i) * 8 + i);
      int index = row * W_WINDOW + tap;
      if (TRANSPOSED) index = H_WINDOW * W_WINDOW - 1 - index;
      if (share.channel + channel < CHANNELS)
        dw[index * CHANNELS + share.channel + channel] = total;
    }
    __syncwarp();
  }
}

void sum_bias(const Share& share, const float* own, float* dbias) {
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8; ++i) *shared<float>(4 * (threadIdx.x * 8 + i)) = own[i];
  __syncthreads();
  if (threadIdx.x >= BLOCK_CHANNELS || share.channel + threadIdx.x >= CHANNELS) return;
  float total = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < THREADS * 8; i += BLOCK_CHANNELS) total += *shared<float>(4 * i);
  dbias[share.channel + threadIdx.x] = total;
}

// Each worker has a row of `partials`, with dw and then the bias gradient.
extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) void banded(Tensors tensors,
                                                                         float* partials) {
  if (GATHERS) allow_next_kernel();
  Share share;
  Tick tick{Share::first_step(share.worker)}, before{0, 1};
  int end = Share::first_step(share.worker + 1), oldest = 0, warp = threadIdx.x / 32;
  Arrivals arrivals;
  Squares squares[WARP_CHANNELS] = {};
  arrivals.request(tensors, share, tick);
  if (WRITES) stage_bands(tensors, share);
  while (true) {
    if (tick.step < end) arrivals.place(tick, oldest);
    oldest = in_ring(oldest + ROWS);
    if (tick.next().step < end) arrivals.request(tensors, share, tick.next());
    if (WRITES && before.multiplies()) write_sums(tensors, share, before);
    __syncthreads();
    if (tick.step >= end) break;
    if (tick.multiplies()) {
#pragma unroll
      for (int i = 0; i < WARP_CHANNELS; ++i) {
        if constexpr (WRITES) convolve(oldest, i * WARPS + warp);
        if constexpr (GATHERS) gather(oldest, i * WARPS + warp, squares[i]);
      }
    }
    __syncthreads();
    before = tick, tick = tick.next();
  }

  if constexpr (GATHERS) {
    constexpr int WEIGHTS = H_WINDOW * W_WINDOW * CHANNELS;
    float* row = partials + int64(share.worker) * (WEIGHTS + SUMS_BIAS * CHANNELS);
#pragma unroll
    for (int i = 0; i < WARP_CHANNELS; ++i) sum_diagonals(share, i * WARPS + warp, squares[i], row);
    if (SUMS_BIAS) sum_bias(share, arrivals.dbias, row + WEIGHTS);
  }
}
