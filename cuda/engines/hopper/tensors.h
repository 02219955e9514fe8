// What the engines of hopper.cu and streamed.cu give their kernels.
#pragma once

#include "engines/engine.h"
#include "engines/hopper/config.h"
#include "steps/source.h"

namespace jcc {

// As Tensors in hopper_tiles.cuh.
struct HopperTensors {
  CUtensorMap source, partner, saved, dz;
  CUdeviceptr weights, target, kept, sums;
  Addresses operands;

  void write_to(const Problem& p, Role result, const Buffers& b) {
    target = b[p.has(kGated) ? kGated : result];
    kept = b[p.has(kGated) ? result : kSaved];
  }
};

// The copies round float32 to TF32, unless it is wanted `exact`.
inline CUtensorMap tensor_map(const TensorView& view, const Problem& problem, CUdeviceptr address,
                              bool exact) {
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5];
  for (int i = 0; i < 5; ++i) {
    sizes[i] = view.sizes[i], box[i] = view.box[i], steps[i] = view.steps[i];
    strides[i] = sizes[i] * (i ? strides[i - 1] : problem.item_size());
  }
  auto wide = exact ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  auto type = problem.item_size() == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : wide;
  auto swizzle =
      box[0] * problem.item_size() == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  JCC_DRIVER(cuTensorMapEncodeTiled, &map, type, 5, reinterpret_cast<void*>(address), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// A job that asks for registers which the block was never given would wait for ever.
inline void require_registers(const Kernel& kernel, int64_t at_launch) {
  if (kernel.registers() < at_launch)
    throw std::runtime_error("it compiled to too few registers to share out");
}

}  // namespace jcc
