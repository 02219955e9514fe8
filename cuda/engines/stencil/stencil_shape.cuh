// The index arithmetic of stencil.cu, all of it known at compile time. config.cc supplies
// the upper-case constants.
#pragma once

#include "steps.cuh"

// Target position o and tap k meet the source at (o * STEP + k * DILATION - PAD) / UPSAMPLE.
// A tile's members are SPACING apart, and between them they read SPAN slots that are UNIT apart.
template <int SOURCE_, int TARGET_, int WINDOW_, int STEP, int UPSAMPLE, int DILATION, int PAD,
          int TILE_, int SPACING_, int UNIT>
struct Axis {
  static constexpr int SOURCE = SOURCE_, TARGET = TARGET_, WINDOW = WINDOW_, TILE = TILE_;
  static constexpr int SPACING = SPACING_;
  static constexpr int TILES = (TARGET + TILE * SPACING - 1) / (TILE * SPACING) * SPACING;
  static constexpr int PER_MEMBER = SPACING * STEP / UNIT, PER_TAP = DILATION / UNIT;
  static constexpr int SPAN = (TILE - 1) * PER_MEMBER + (WINDOW - 1) * PER_TAP + 1;
  // Then every tile falls on the source's grid alike, and slots between its points vanish.
  static constexpr bool ALIGNED = TILE % UPSAMPLE == 0;

  static int origin(int tile) { return tile / SPACING * (TILE * SPACING) + tile % SPACING; }
  static constexpr int slot(int member, int tap) { return member * PER_MEMBER + tap * PER_TAP; }
  static constexpr bool live(int slot) { return !ALIGNED || (slot * UNIT - PAD) % UPSAMPLE == 0; }

  // The tap by which `member` reads `slot`, or -1.
  static constexpr int tap(int member, int slot) {
    int rest = slot - member * PER_MEMBER;
    return rest >= 0 && rest % PER_TAP == 0 && rest / PER_TAP < WINDOW ? rest / PER_TAP : -1;
  }

  // A slot's source position is base + shift. The shift is a constant wherever it can be, so that
  // it becomes part of the load instruction. The window starts `skipped` taps further on.
  static int base(int origin, int skipped = 0) {
    return ALIGNED ? origin / UPSAMPLE * STEP + skipped * DILATION / UPSAMPLE : 0;
  }
  static int beyond_base(int origin, int slot, int skipped) {
    return (ALIGNED ? 0 : origin * STEP + skipped * DILATION) + slot * UNIT - PAD;
  }
  static int shift(int origin, int slot, int skipped = 0) {
    return beyond_base(origin, slot, skipped) / UPSAMPLE;
  }
  static bool inside(int origin, int slot, int skipped = 0) {
    return beyond_base(origin, slot, skipped) % UPSAMPLE == 0 &&
           unsigned(base(origin, skipped) + shift(origin, slot, skipped)) < SOURCE;
  }
  static bool holds(int origin, int member) {
    return TARGET % (TILE * SPACING) == 0 || origin + member * SPACING < TARGET;
  }
};

#define AXIS(A)                                                                           \
  Axis<A##_SOURCE, A##_TARGET, A##_WINDOW, A##_STEP, A##_UPSAMPLE, A##_DILATION, A##_PAD, \
       A##_TILE, A##_SPACING, A##_UNIT>
using D = AXIS(D);
using H = AXIS(H);
using W = AXIS(W);

// A thread has X_VECTOR channels of x and Y_VECTOR of y. A thin side is held whole by every thread;
// on the other sides, each lane has its own channels.
constexpr bool DEPTHWISE = !X_THIN && !Y_THIN;
constexpr int PAIRS = DEPTHWISE ? Y_VECTOR : X_VECTOR * Y_VECTOR;
constexpr int VECTORS = X_THIN ? FEATURES / Y_VECTOR : CHANNELS / X_VECTOR;
constexpr int x_of(int pair) { return pair / (PAIRS / X_VECTOR); }
constexpr int y_of(int pair) { return pair % Y_VECTOR; }

// The source is x and the target y, or the other way round if TRANSPOSED.
constexpr bool SOURCE_THIN = TRANSPOSED ? Y_THIN : X_THIN,
               TARGET_THIN = TRANSPOSED ? X_THIN : Y_THIN;
constexpr int SOURCE_VECTOR = TRANSPOSED ? Y_VECTOR : X_VECTOR;
constexpr int TARGET_VECTOR = TRANSPOSED ? X_VECTOR : Y_VECTOR;
constexpr int SOURCE_CHANNELS = TRANSPOSED ? FEATURES : CHANNELS;
constexpr int TARGET_CHANNELS = TRANSPOSED ? CHANNELS : FEATURES;
constexpr int source_of(int pair) { return TRANSPOSED ? y_of(pair) : x_of(pair); }
constexpr int target_of(int pair) { return TRANSPOSED ? x_of(pair) : y_of(pair); }

constexpr int TAPS = D::WINDOW * H::WINDOW * ROW_TAPS;
constexpr int WEIGHTS_PER_TAP = DEPTHWISE ? FEATURES : CHANNELS * FEATURES;

// Where a vector's pair sits in w, for the tap numbered as the stencil walks it.
int weight_index(int tap, int vector, int pair) {
  int channel = DEPTHWISE ? 0 : (X_THIN ? 0 : vector * X_VECTOR) + x_of(pair);
  int feature = (Y_THIN ? 0 : vector * Y_VECTOR) + y_of(pair);
  return (TRANSPOSED ? TAPS - 1 - tap : tap) * WEIGHTS_PER_TAP + channel * FEATURES + feature;
}

// A pass covers the taps whose weights fit in registers together: one depth of the window, one row
// of it if ROLLED, or one segment of a long row. W::WINDOW is then the segment's length.
constexpr int PASS_ROWS = ROLLED ? 1 : H::WINDOW;
constexpr int PASS_TAPS = PASS_ROWS * W::WINDOW;
constexpr int SEGMENTS = (ROW_TAPS + W::WINDOW - 1) / W::WINDOW;
constexpr int PASSES = TAPS / (PASS_ROWS * ROW_TAPS) * SEGMENTS;

struct Pass {
  int rows, skipped;  // The groups of PASS_ROWS before it, and the taps before it in its row.

  explicit Pass(int index) : rows(index / SEGMENTS), skipped(index % SEGMENTS * W::WINDOW) {}
  int first_tap() const { return rows * PASS_ROWS * ROW_TAPS + skipped; }
  // A row's last segment may be short.
  bool has(int tap) const { return ROW_TAPS % W::WINDOW == 0 || skipped + tap < ROW_TAPS; }
};

constexpr int LANE_GROUPS = (VECTORS + LANES - 1) / LANES;
constexpr int THREADS = LANES * SLOTS;
constexpr int TILES = BATCH * D::TILES * H::TILES * W::TILES;
