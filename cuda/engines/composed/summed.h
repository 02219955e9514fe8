// A convolution's moments, from a pass of their own.
#pragma once

#include "engines/engine.h"

namespace jcc {

// Fills kMoments from the result that is in the buffers.
std::unique_ptr<Engine> make_moments_pass(Device& device, const Problem& problem);
KernelSource moments_source(const Problem& problem);

}  // namespace jcc
