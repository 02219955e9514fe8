// The backward pass as its parts, each tuned on its own: what a one-pass kernel has to beat.
#pragma once

#include "engines/engine.h"

namespace jcc {

// The part that makes kDx, and its launch once dz is at the front of the workspace or is dy itself.
Problem input_gradient_part(const Problem& backward);
void run_input_gradient(const Plan& part, CUstream stream, const Buffers& all, int64_t dz_bytes);

// The same passes, with direct.cu for samples of dx and dw. Its kernels serve every shape.
std::unique_ptr<Engine> make_backward_reference(Device& device, const Problem& backward);
std::vector<KernelSource> backward_reference_sources(const Problem& backward);

}  // namespace jcc
