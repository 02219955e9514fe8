// fprop and dgrad on Hopper's tensor cores, for weights that do not fit in shared memory. The
// constants come from streamed.cc.
//
// `arrange` first lays the weights out as the products read them. A block of `streamed` then works
// through *items*: a tile of one phase, for a block of target channels. Each writer keeps a strip's
// sums, while one thread sends the source's boxes and the weights through a ring each, a slab of
// source channels at a time. A box is loaded once for all of its taps.
#include "hopper_moments.cuh"
#include "streamed_prepare.cuh"

void send(const Tensors& tensors) {
  Boxes boxes;
  Weights weights;
  wait_for_previous_kernel();
  for (unsigned i = blockIdx.x; i < ITEMS; i += gridDim.x) {
    Item item(i);
    const Element* block = tensors.weights + i % TARGET_BLOCKS * BLOCK_VECTORS * VECTOR;
    item.for_each_step([&](int slab, const int* visit) {
      if (!PREPARES && visit[OPENS_BOX]) send_box(tensors, item.corner(slab, visit[BOX]), boxes);
      weights.claim(SLAB_WEIGHT_BYTES);
      load_bytes(block + (visit[TAP] * SLABS + slab) * TARGET_BLOCK * SOURCE_SLAB,
                 SLAB_WEIGHT_BYTES, weights.start(), weights.landed());
      weights.advance();
    });
  }
}

void add_products(Unit& unit, int source_at, int weights_at) {
  Matrix source = Strip::source(source_at), weights = arranged_weights(weights_at);
  pin(unit.sums);
  begin_products();
#pragma unroll
  for (int i = 0; i < LINE_VECTORS / 2; ++i) {
    multiply<false, WRITE_COLUMNS>(unit.sums, source.shifted(32 * i),
                                   weights.shifted(2 * i * TARGET_BLOCK * 16));
  }
  finish_products();
  pin(unit.sums);
}

// The registers hold the full operands of half of the sums, so those loads are in flight together.
void finish(const Tensors& tensors, const Share& share, Unit& unit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Steps<VECTOR> steps[Unit::VECTORS];
    unit.for_each_vector_of(half, share, share.place(0), [&](int vector, Position at, bool wanted) {
      steps[vector].load<FULL>(tensors.operands, at, wanted);
    });
#pragma unroll
    for (Steps<VECTOR>& one : steps) one.for_each_full_word(hold);
    unit.for_each_vector_of(half, share, share.place(0), [&](int vector, Position at, bool wanted) {
      steps[vector].load<CHANNEL | SAMPLE>(tensors.operands, at, wanted);
      unit.store_vector<0>(tensors, steps[vector], half, vector, at, wanted);
    });
  }
}

void write(const Tensors& tensors, int writer) {
  int team = writer / TEAM;
  Relay relay;
  Boxes boxes;
  Weights weights;
  for (unsigned i = blockIdx.x; i < ITEMS; i += gridDim.x) {
    Item item(i);
    Unit unit{Strip(writer), item.phase, 0, {}};
    unit.for_each_vector(item.share, item.share.place(0), [&](int, int, Position at, bool wanted) {
      if (wanted) Steps<VECTOR>::prefetch(tensors.operands, at.element);
    });
    int before_relay = team == 1 ? max(0, item.steps() - LEAD) : -1;
    item.for_each_step([&](int, const int* visit) {
      if (TEAMS > 1 && before_relay-- == 0) relay.take_over();
      int offset = visit[OFFSET], opens = visit[OPENS_BOX], closes = visit[CLOSES_BOX];
      if (opens) wait(ready(boxes), boxes.parity);
      wait(weights.landed(), weights.parity);
      add_products(unit, boxes.start() + unit.strip.in_source() + offset, weights.start());
      __syncwarp();
      weights.release();
      if (closes) boxes.release();
    });
    if (TEAMS > 1 && team == 0 && item.steps() > 0) relay.hand_over();
    finish(tensors, item.share, unit);
    if constexpr (MOMENTS) {
      Moments moments;
      moments.add(unit);
      moments.write<TEAM>(static_cast<float*>(tensors.sums), i / TARGET_BLOCKS * TEAMS + team,
                          ITEMS / TARGET_BLOCKS * TEAMS, item.share, writer % TEAM,
                          Weights::END + team * TEAM * Moments::BYTES,
                          [team] { sync_team<128 * TEAM>(team); });
    }
  }
}

extern "C" __global__ void arrange(const Element* weights, Element* to) {
  allow_next_kernel();
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= TARGET_BLOCKS * BLOCK_VECTORS) return;
  Share share{int(i / BLOCK_VECTORS * TARGET_BLOCK), 0, 0, 0, 1, 1};
  arrange_weights<SLABS * LINE_VECTORS>(weights, share, i % BLOCK_VECTORS, to + i * VECTOR);
}

// `tensors.weights` are those that `arrange` has written.
extern "C" __global__ __launch_bounds__(THREADS,
                                        1) void streamed(const __grid_constant__ Tensors tensors) {
  if (MOMENTS) allow_next_kernel();
  if (threadIdx.x == 0) {
    Boxes().init();
    Weights().init();
    Relay::init();
    for (Boxes boxes; PREPARES && !boxes.parity; boxes.advance())
      init_barrier(ready(boxes), PREPARERS / 32);
    publish_shared();
  }
  __syncthreads();
  if (int writer = warpgroup_index() - 1; writer < 0) {
    resize_registers<REGISTERS, FEEDER_REGISTERS>();
    if (threadIdx.x == 0) send(tensors);
    if constexpr (PREPARES) {
      if (threadIdx.x >= 32) prepare(tensors);
    }
  } else {
    resize_registers<REGISTERS, WRITER_REGISTERS>();
    write(tensors, writer);
  }
}
