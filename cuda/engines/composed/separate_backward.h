// The backward pass as its parts, each tuned on its own: what a one-pass kernel has to beat.
#pragma once

#include "engines/engine.h"

namespace jcc {

// The part that makes kDx, and its launch once dz is at the front of the workspace or is dy itself.
Problem input_gradient_part(const Problem& backward);
void run_input_gradient(const Plan& part, CUstream stream, const Buffers& all, int64_t dz_bytes);

std::unique_ptr<Engine> make_separate_backward(Device& device, const Problem& backward);

}  // namespace jcc
