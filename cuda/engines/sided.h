// What stencil.cu and banded.cu share: they read one side with its halo, and write the other or
// gather dw against it.
#pragma once

#include "engines/passes/helpers.h"
#include "steps/source.h"

namespace jcc {

// As their Tensors. The source is y if `transposed`.
struct SidedTensors {
  SidedTensors(const Problem& p, bool transposed, const Buffers& b)
      : source(b[transposed ? kY : kX]),
        saved(b[kSaved]),
        partner(b[transposed ? kX : kY]),
        weights(b[kW]),
        target(p.op == Op::kBackward ? b[kDx] : partner),
        kept(saved),
        operands(addresses_from(kOperand, b)) {}

  CUdeviceptr source, saved, partner, weights, target, kept;
  Addresses operands;
};

// The floats in a row of partial sums: dw and the bias gradient, or both moments.
inline int64_t partial_width(const Problem& p) {
  if (p.forward()) return 2 * p.has(kMoments) * p.values().shape.back();
  return p.operand(kW).elements() + p.sums_bias() * p.features;
}

}  // namespace jcc
