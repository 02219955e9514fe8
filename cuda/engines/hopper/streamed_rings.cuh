// What the jobs of streamed.cu agree on: its items, and the rings through which their operands go.
#pragma once

#include "hopper_tiles.cuh"

constexpr int SLABS = (SOURCE_CHANNELS + SOURCE_SLAB - 1) / SOURCE_SLAB;
constexpr int LINE_VECTORS = SOURCE_LINE / 16, SLAB_WEIGHT_BYTES = TARGET_BLOCK * SOURCE_LINE;
constexpr int BLOCK_VECTORS = TAPS * SLABS * LINE_VECTORS * TARGET_BLOCK;
constexpr int ITEMS = ALL_TILES * PHASES * TARGET_BLOCKS;

// The columns of the table VISITS, which lists the taps by phase and box. PHASE_VISITS says where
// each phase starts in it.
enum { TAP, BOX, OFFSET, OPENS_BOX, CLOSES_BOX };

// One job's place in a ring. A slot is `landed`, and then `freed` by every warp of the writers.
template <int START, int BYTES, int SLOTS, int BARRIERS>
struct Ring {
  static constexpr int END = START + SLOTS * BYTES, BARRIERS_END = BARRIERS + SLOTS * 16;
  int slot = 0, parity = 0;

  int start() const { return START + slot * BYTES; }
  int landed() const { return BARRIERS + slot * 16; }
  int freed() const { return landed() + 8; }
  void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }

  void init() {
    for (; !parity; advance()) init_barrier(landed(), 1), init_barrier(freed(), 4 * WRITERS);
  }
  // A barrier that has not yet completed a round counts as having the other parity.
  void claim(int bytes) const {
    wait(freed(), parity ^ 1);
    arrive_expecting(landed(), bytes);
  }
  void release() {
    if (threadIdx.x % 32 == 0) arrive(freed());
    advance();
  }
};
using Boxes = Ring<0, SOURCE_BOX_BYTES, BOX_SLOTS, BARRIERS_AT>;
using Weights = Ring<Boxes::END, SLAB_WEIGHT_BYTES, WEIGHT_SLOTS, Boxes::BARRIERS_END>;

// Writers may form two teams. The second keeps an item's last LEAD steps until the first has done
// them, so that each team multiplies while the other stores.
constexpr int TEAM = WRITERS / TEAMS;
struct Relay {
  static constexpr int DONE = Weights::BARRIERS_END, SEEN = DONE + 8;
  int parity = 0;

  static void init() { init_barrier(DONE, 4 * TEAM), init_barrier(SEEN, 4 * TEAM); }
  void hand_over() { meet(SEEN, parity ^ 1, DONE); }
  void take_over() { meet(DONE, parity, SEEN); }

 private:
  void meet(int awaited, int awaited_parity, int answer) {
    wait(awaited, awaited_parity);
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(answer);
    parity ^= 1;
  }
};

// The barrier after which a box may be multiplied.
constexpr bool PREPARES = Prologue::COUNT > 0;
int ready(const Boxes& boxes) {
  return PREPARES ? Relay::SEEN + 8 + 8 * boxes.slot : boxes.landed();
}

// Neighbouring items read the same tile. Phases rotate, so that no block gets only the long ones.
struct Item {
  Share share;
  int phase;

  explicit Item(unsigned i)
      : share{int(i % TARGET_BLOCKS * TARGET_BLOCK), 0, 0, int(i / TARGET_BLOCKS / PHASES), 1, 1},
        phase((i / TARGET_BLOCKS + share.worker) % PHASES) {}

  int steps() const { return SLABS * (PHASE_VISITS[phase + 1] - PHASE_VISITS[phase]); }

  Corner corner(int slab, int box) const {
    Place place = share.place(0);
    Corner corner{{slab * SOURCE_SLAB, 0, 0, 0, place.sample}};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      corner.at[3 - axis] = place.at[axis] * SOURCE_STEP[axis] + BOX_STARTS[box][axis];
    return corner;
  }

  template <typename Visit>
  void for_each_step(Visit visit) const {
    int first = PHASE_VISITS[phase], end = PHASE_VISITS[phase + 1];
#pragma unroll 1
    for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll 1
      for (int i = first; i < end; ++i) visit(slab, VISITS[i]);
    }
  }
};

void send_box(const Tensors& tensors, const Corner& corner, Boxes& boxes) {
  boxes.claim(SPAN_PIXELS * SOURCE_LINE);
  load_box(tensors.source, corner, boxes.start(), boxes.landed());
  boxes.advance();
}
