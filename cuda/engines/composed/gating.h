// Any engine for the convolution, and then a pass for its gate: gate.cu.
#pragma once

#include "problem/problem.h"
#include "runtime/kernel.h"

namespace jcc {

KernelSource gate_source(const Problem& problem);

}  // namespace jcc
