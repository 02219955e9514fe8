// The writers of hopper.cu: fprop or dgrad, with the weights resident in shared memory.
#pragma once

#include "hopper_moments.cuh"
#include "hopper_stages.cuh"

constexpr int DEPTH_STEPS = (SOURCE_CHANNELS * sizeof(Element) + 31) / 32;
constexpr int WEIGHT_VECTORS = 2 * DEPTH_STEPS;  // For each tap and target channel.
#ifdef GATHERS
using Written = StepsToDx;
#else
using Written = Epilogue;
#endif

void stage_weights(const Tensors& tensors, const Share& share) {
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < TAPS * WEIGHT_VECTORS * TARGET_BLOCK; i += THREADS) {
    arrange_weights<WEIGHT_VECTORS>(tensors.weights, share, i,
                                    shared<Element>(WEIGHTS_AT + i * 16));
  }
  for (int i = threadIdx.x; BIAS && i < TARGET_BLOCK; i += THREADS) {
    load_bias<1>(tensors.operands, share.group * TARGET_CHANNELS + paired(share.target + i),
                 share.target + i < TARGET_CHANNELS, shared<float>(CHANNEL_VALUES_AT) + i);
  }
  publish_shared();
}

// What one warpgroup does at a time.
struct Turn : Unit {
  static constexpr int COUNT = Strip::COUNT * PASSES * PHASES;
  Steps<VECTOR, Written> steps[2][VECTORS];

  explicit Turn(unsigned i)
      : Unit{Strip(i / PASSES / PHASES), int(i / PASSES % PHASES),
             int(i % PASSES * WRITE_COLUMNS)} {
#pragma unroll
    for (int j = 0; j < VECTORS * VECTOR; ++j) {
      float bias = BIAS ? shared<float>(CHANNEL_VALUES_AT)[channel(j / VECTOR) + j % VECTOR] : 0;
      sums[sum_index(j / VECTOR, 0, j % VECTOR)] = sums[sum_index(j / VECTOR, 1, j % VECTOR)] =
          bias;
    }
  }

  template <int PHASE = 0>
  void convolve(int stage) {
    if constexpr (PHASE + 1 < PHASES) {
      if (phase != PHASE) return convolve<PHASE + 1>(stage);
    }
    Matrix source = Strip::source(stage + strip.in_source());
    Matrix weights = arranged_weights(WEIGHTS_AT + first_column * 16);
    pin(sums);
    begin_products();
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      if (TAP_PHASES[tap] != PHASE) continue;
#pragma unroll
      for (int step = 0; step < DEPTH_STEPS; ++step) {
        int depth = step * 32 / SOURCE_LINE * SOURCE_BOX_BYTES + step * 32 % SOURCE_LINE;
        multiply<false, WRITE_COLUMNS>(
            sums, source.shifted(TAP_OFFSETS[tap] + depth),
            weights.shifted((tap * WEIGHT_VECTORS + 2 * step) * TARGET_BLOCK * 16));
      }
    }
    finish_products();
    pin(sums);
  }

  // Full operands come from memory while the products run.
  void request_operands(const Tensors& tensors, const Share& share, const Place& place) {
    for_each_vector(share, place, [&](int half, int vector, Position at, bool wanted) {
      steps[half][vector].load<FULL>(tensors.operands, at, wanted);
      steps[half][vector].for_each_full_word(hold);
    });
  }

  void write(const Tensors& tensors, const Share& share, const Place& place) {
    for_each_vector(share, place, [&](int half, int vector, Position at, bool wanted) {
      steps[half][vector].load<CHANNEL | SAMPLE>(tensors.operands, at, wanted);
      store_vector<BIAS>(tensors, steps[half][vector], half, vector, at, wanted);
    });
  }
};

// The writers take turns, carrying on from one tile to the next.
void write(const Tensors& tensors, const Share& share, int writer) {
  Moments moments;
  for (int i = 0, next = writer; i < share.tiles; ++i, next -= Turn::COUNT) {
    Stage stage(i);
    wait(stage.ready, stage.parity);
    if (next >= Turn::COUNT) stage.release();
#pragma unroll 1
    for (; next < Turn::COUNT; next += WRITERS) {
      Turn turn(next);
      turn.request_operands(tensors, share, share.place(i));
      turn.convolve(stage.start);
      if (next + WRITERS >= Turn::COUNT) stage.release();
      turn.write(tensors, share, share.place(i));
      if constexpr (MOMENTS) moments.add(turn);
    }
  }
  // The stages are free once the other jobs have ended, which __syncthreads waits for too.
  if constexpr (MOMENTS) {
    moments.write<WRITERS>(static_cast<float*>(tensors.sums), share.worker, share.workers, share,
                           writer, 0, [] { __syncthreads(); });
  }
}
