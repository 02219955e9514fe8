// Where banded.cu keeps things in shared memory, and in which order a block goes through its work.
// config.cc supplies the upper-case constants.
//
// A *chunk* is eight neighbouring pixels of one channel. A *segment* is TILES chunks of a row of
// the target, which read HALO more of the source. A *group* is SEGMENTS of those, of any samples,
// and gives a product its 16 rows.
#pragma once

#include "banded_intrinsics.cuh"
#include "steps.cuh"

constexpr int HALO = (W_WINDOW + 6) / 8, USED = TILES * SEGMENTS;
constexpr int SEGMENTS_IN_ROW = (W_TARGET + 8 * TILES - 1) / (8 * TILES);
constexpr int STEPS = (H_TARGET + ROWS - 1) / ROWS;  // Of a group.
constexpr int ALL_STEPS = (BATCH * SEGMENTS_IN_ROW + SEGMENTS - 1) / SEGMENTS * STEPS;
constexpr int VECTORS = BLOCK_CHANNELS / 8;
constexpr int CHANNEL_BLOCKS = (CHANNELS + BLOCK_CHANNELS - 1) / BLOCK_CHANNELS;
constexpr int PARTS = (H_WINDOW + PART_TAPS - 1) / PART_TAPS;

// Rows of each channel. Chunk i of segment s is number i * SEGMENTS + s, so that those of a product
// lie side by side. Each vector of channels starts in other banks.
template <int START, int ROWS_, int CHUNKS_, int ITEM>
struct Planes {
  static constexpr int ROWS = ROWS_, CHUNKS = CHUNKS_, LINE = CHUNKS * 8 * ITEM;
  static constexpr int ROW = BLOCK_CHANNELS * LINE + 128, END = START + ROWS * ROW;

  static int at(int row, int channel, int pixel) {
    return START + row * ROW + channel * LINE + channel / 8 * (128 / VECTORS) + pixel * ITEM;
  }
};
using Source = Planes<0, ROWS + PART_TAPS - 1, (TILES + HALO) * SEGMENTS, 2>;  // A ring of rows.
using Partner = Planes<Source::END, GATHERS * ROWS, 16, 2>;
using Sums = Planes<Partner::END, WRITES * ROWS, 16, 4>;

// A row of the window, as a word for each tap from -8 on with the tap after it. A band's matrices
// are read straight from these.
constexpr int BAND_WORDS = 8 * HALO + 16;
int band_at(int channel, int tap_row, int tap) {
  return Sums::END + ((channel * H_WINDOW + tap_row) * BAND_WORDS + 8 + tap) * 4;
}

int in_ring(int row) { return row < Source::ROWS ? row : row - Source::ROWS; }

// A block's part of the channels and of the window's rows. Blocks that run together share pixels.
struct Share {
  int channel = blockIdx.x % CHANNEL_BLOCKS * BLOCK_CHANNELS;
  int tap_row = blockIdx.x / CHANNEL_BLOCKS % PARTS * PART_TAPS;
  int worker = blockIdx.x / (CHANNEL_BLOCKS * PARTS);

  static int first_step(int worker) {
    return int64(worker) * ALL_STEPS / (gridDim.x / (CHANNEL_BLOCKS * PARTS));
  }
};

// Each tick loads ROWS rows. A run of steps starts with some that only fill the ring.
struct Tick {
  static constexpr int LEAD = (PART_TAPS - 1 + ROWS - 1) / ROWS;
  int step, early = LEAD;

  bool multiplies() const { return early == 0; }
  int row() const { return (step % STEPS - early) * ROWS; }
  Tick next() const {
    return early ? Tick{step, early - 1} : Tick{step + 1, (step + 1) % STEPS ? 0 : LEAD};
  }
};

// Four pixels of a vector of channels: what a thread moves between a tensor and the planes.
template <typename P>
struct Piece {
  static constexpr int COUNT = ROWS * 2 * P::CHUNKS * VECTORS;
  static constexpr int EACH = (COUNT + THREADS - 1) / THREADS;
  bool exists;
  int channel, row, pixel;  // In the planes.
  int tile, sample, column;
  bool ends_row;

  Piece(const Tick& tick, int turn) {
    unsigned i = turn * THREADS + threadIdx.x;
    exists = COUNT % THREADS == 0 || i < COUNT;
    channel = i % VECTORS * 8, pixel = i / VECTORS % (2 * P::CHUNKS) * 4;
    row = i / VECTORS / (2 * P::CHUNKS);
    unsigned segment = tick.step / STEPS * SEGMENTS + pixel / 8 % SEGMENTS;
    tile = pixel / 8 / SEGMENTS, sample = segment / SEGMENTS_IN_ROW;
    column = (segment % SEGMENTS_IN_ROW * TILES + tile) * 8 + pixel % 8;
    ends_row = (segment + 1) % SEGMENTS_IN_ROW == 0;
  }
};

// A piece's pixels in a tensor of these sizes.
template <int HEIGHT, int WIDTH>
struct Pixels {
  int64 pixel;
  int channel, column;
  bool inside;

  template <typename P>
  Pixels(const Share& share, const Piece<P>& piece, int first_row, int shift, bool wanted)
      : channel(share.channel + piece.channel), column(piece.column + shift) {
    int row = first_row + piece.row;
    pixel = (int64(piece.sample) * HEIGHT + row) * WIDTH + column;
    inside = wanted && piece.exists && piece.sample < BATCH && unsigned(row) < HEIGHT &&
             channel < CHANNELS;
  }

  int64 element(int i) const { return (pixel + i) * CHANNELS + channel; }
  bool holds(int i) const { return inside && unsigned(column + i) < WIDTH; }
};
