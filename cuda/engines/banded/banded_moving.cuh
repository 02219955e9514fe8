// Moves banded.cu's operands between channel-last tensors and its planes.
#pragma once

#include "banded_planes.cuh"

struct Tensors {
  const Element *source, *saved, *partner, *weights;
  Result *target, *kept;
  Addresses operands;
};

// Channel i of two neighbouring pixels.
unsigned pair_of(const Raw<8>& left, const Raw<8>& right, int i) {
  unsigned low = left.words[0][i / 2], high = right.words[0][i / 2];
  return __byte_perm(low, high, i % 2 ? 0x7632 : 0x5410);
}

void stage_bands(const Tensors& t, const Share& share) {
  for (unsigned i = threadIdx.x; i < H_WINDOW * BAND_WORDS * VECTORS; i += THREADS) {
    int tap = int(i % BAND_WORDS) - 8, row = i / BAND_WORDS % H_WINDOW;
    int channel = i / BAND_WORDS / H_WINDOW * 8;
    Raw<8> taps[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      int index = row * W_WINDOW + tap + j;
      if (TRANSPOSED) index = H_WINDOW * W_WINDOW - 1 - index;
      taps[j].load(t.weights + index * CHANNELS + share.channel + channel,
                   unsigned(tap + j) < W_WINDOW && share.channel + channel < CHANNELS);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j)
      *shared<unsigned>(band_at(channel + j, row, tap)) = pair_of(taps[0], taps[1], j);
  }
}

struct Quad {
  Raw<8> pixels[4];

  template <typename Where>
  void load(const Element* tensor, const Where& where) {
    const Element* first = opaque(tensor + where.element(0));
#pragma unroll
    for (int i = 0; i < 4; ++i) pixels[i].load(first + i * CHANNELS, where.holds(i));
  }

  template <typename P>
  void place(const Piece<P>& piece, int row) const {
    if (!piece.exists) return;
    int at = P::at(row, piece.channel, piece.pixel);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      *shared<Words<8>>(at + i * P::LINE) = {pair_of(pixels[0], pixels[1], i),
                                             pair_of(pixels[2], pixels[3], i)};
    }
  }
};

using TargetPixels = Pixels<H_TARGET, W_TARGET>;

// A tick's rows, which wait in registers while the tick before it multiplies.
struct Arrivals {
  Quad source[Piece<Source>::EACH], saved[Piece<Source>::EACH], partner[Piece<Partner>::EACH];
  float dbias[8] = {};

  void request(const Tensors& t, const Share& share, const Tick& tick) {
    int first_row = tick.row() + share.tap_row + PART_TAPS - 1 - H_PAD;
#pragma unroll
    for (int i = 0; i < Piece<Source>::EACH; ++i) {
      Piece<Source> piece(tick, i);
      bool is_read = piece.row + PART_TAPS - 1 >= tick.early * ROWS;
      Pixels<H_SOURCE, W_SOURCE> where(share, piece, first_row, -W_PAD, is_read);
      source[i].load(t.source, where);
      if (LOADS_SAVED) saved[i].load(t.saved, where);
    }
#pragma unroll
    for (int i = 0; i < GATHERS * Piece<Partner>::EACH; ++i) {
      Piece<Partner> piece(tick, i);
      bool wanted = tick.multiplies() && piece.tile < TILES;
      partner[i].load(t.partner, TargetPixels(share, piece, tick.row(), 0, wanted));
    }
  }

  // Turns dy into dz, or applies the prologue. Halos are loaded twice, and must be counted once.
  void prepare(Raw<8>& pixel, const Raw<8>& kept, bool counts) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = through_prologue(pixel[i]);
      if (LOADS_SAVED) values[i] = Steps<1>{}.gradient(0, values[i], kept[i]);
      if (SUMS_BIAS && counts) dbias[i] += values[i];
    }
#pragma unroll
    for (int i = 0; i < 4 * (LOADS_SAVED || Prologue::COUNT > 0); ++i)
      pixel.words[0][i] = Element::word(values, 8, i);
  }

  void place(const Tick& tick, int oldest) {
#pragma unroll
    for (int i = 0; i < Piece<Source>::EACH; ++i) {
      Piece<Source> piece(tick, i);
      bool counts =
          (tick.multiplies() || tick.step % STEPS == 0) && (piece.tile < TILES || piece.ends_row);
#pragma unroll
      for (int j = 0; j < 4; ++j) prepare(source[i].pixels[j], saved[i].pixels[j], counts);
      source[i].place(piece, in_ring(oldest + piece.row));
    }
    if (!GATHERS || !tick.multiplies()) return;
#pragma unroll
    for (int i = 0; i < Piece<Partner>::EACH; ++i) {
      Piece<Partner> piece(tick, i);
      partner[i].place(piece, piece.row);
    }
  }
};

void write_sums(const Tensors& t, const Share& share, const Tick& tick) {
#pragma unroll
  for (int turn = 0; turn < Piece<Sums>::EACH; ++turn) {
    Piece<Sums> piece(tick, turn);
    TargetPixels where(share, piece, tick.row(), 0, piece.tile < TILES);
    if (!where.holds(0)) continue;
    auto position = [&](int i) {
      return Position{where.element(i), int64(unsigned(where.pixel) / SAMPLE_PIXELS) * CHANNELS,
                      where.channel};
    };
    Steps<8> of_piece, steps[4];
    if (!GATHERS) of_piece.load<CHANNEL | SAMPLE>(t.operands, position(0), true);
#pragma unroll
    for (int i = 0; i < 4 * !GATHERS; ++i) {
      steps[i] = of_piece;
      steps[i].load<FULL>(t.operands, position(i), where.holds(i));
    }
    float sums[4][8];
    int at = Sums::at(piece.row, piece.channel, piece.pixel);
#pragma unroll
    for (int channel = 0; channel < 8; ++channel) {
      Words<16> line = *shared<Words<16>>(at + channel * Sums::LINE);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i][channel] = __uint_as_float(line.word[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int64 element = where.element(i);
      if constexpr (GATHERS) {
        if (where.holds(i)) store<8>(t.target + element, sums[i]);
      } else {
        store_through<0>(steps[i], sums[i], t.target + element, t.kept + element, where.holds(i));
      }
    }
  }
}
