// Layer and RMS norms over the channels, forward and backward: norm.cu.
#pragma once

#include "engines/engine.h"
#include "runtime/kernel.h"

namespace jcc {

constexpr int kNormThreads = 128;

KernelSource norm_source(const Problem& problem);
std::unique_ptr<Engine> make_norm(Device& device, const Problem& problem);

}  // namespace jcc
