// Convolutions on Hopper's tensor cores. The constants come from config.cc.
//
// A block stays resident and works through tiles of pixels. For each it loads the *source* tensor
// once, with its halo, so that a tap is only an offset into shared memory. Its warpgroups have
// jobs:
//   feeders        issue the loads, and apply a prologue or turn dy into dz where it landed;
//   writers        multiply the source by the resident weights, and write the *target* tensor;
//   gatherers      multiply the source by the *partner*, which is shaped like the target, into dw.
#include "hopper_feed.cuh"
#include "hopper_write.cuh"
#ifdef BY_WARPS
#include "hopper_gather_tf32.cuh"
#elif defined(GATHERS)
#include "hopper_gather.cuh"
#endif

extern "C" __global__ __launch_bounds__(THREADS,
                                        1) void hopper(const __grid_constant__ Tensors tensors) {
  if (SUMS_WIDTH > 0) allow_next_kernel();
  Share share;
  if (threadIdx.x == 0) {
    init_stages();
    for (int i = 0; i < min(STAGES, share.tiles); ++i) load_tile(tensors, share, i);
  }
  if constexpr (WRITERS > 0) stage_weights(tensors, share);
  __syncthreads();

  int job = warpgroup_index() - FEEDERS;
  if (job < 0) {
    resize_registers<REGISTERS, FEEDER_REGISTERS>();
    feed(tensors, share);
  } else if (job < WRITERS) {
    resize_registers<REGISTERS, WRITER_REGISTERS>();
    if constexpr (WRITERS > 0) write(tensors, share, job);
  } else {
#ifdef GATHERS
    resize_registers<REGISTERS, GATHERER_REGISTERS>();
    gather(tensors, share, job - WRITERS);
#endif
  }
}
