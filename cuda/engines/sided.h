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

inline void finish_sums(const PartialSums& sums, CUstream stream, const Problem& p, int64_t rows,
                        const Buffers& b) {
  Role dw = p.op == Op::kBackward ? kDw : kW, dbias = gradient_of(0);
  if (p.has(kMoments)) {
    sums.run(stream, b[kWorkspace], 2, rows, partial_width(p) / 2, {{kMoments, Dtype::kFloat32}},
             b);
  } else if (!p.forward()) {
    sums.run_split(stream, b[kWorkspace], rows, partial_width(p), p.operand(kW).elements(),
                   {dw, p.type(dw)}, {dbias, p.type(dbias)}, b);
  }
}

}  // namespace jcc
