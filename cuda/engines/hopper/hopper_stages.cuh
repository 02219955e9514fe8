// The ring of stages through which the jobs of hopper.cu hand on a block's tiles.
#pragma once

#include "hopper_tiles.cuh"

// The stage of a block's i-th tile. It is `landed`, then `ready` if the feeder has work to do on
// it, then `freed` by every warp of the other jobs.
struct Stage {
  int start, landed, ready, freed, parity;

  explicit Stage(unsigned i)
      : start(i % STAGES * STAGE_BYTES),
        landed(BARRIERS_AT + i % STAGES * 24),
        ready(PREPARES ? landed + 8 : landed),
        freed(landed + 16),
        parity(i / STAGES % 2) {}

  void release() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(freed);
  }
};

void init_stages() {
  for (int i = 0; i < STAGES; ++i) {
    Stage stage(i);
    init_barrier(stage.landed, 1);
    if (PREPARES) init_barrier(stage.ready, 1);
    init_barrier(stage.freed, 4 * (WRITERS + GATHERERS));
  }
  publish_shared();
}
