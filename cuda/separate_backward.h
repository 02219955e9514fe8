// The backward pass as its parts, each tuned on its own: what a one-pass kernel has to beat.
#pragma once

#include "engine.h"

namespace jcc {

// The problems of the parts, in the order in which they run.
std::vector<Problem> backward_parts(const Problem& backward);
std::unique_ptr<Engine> make_separate_backward(Device& device, const Problem& backward);

}  // namespace jcc
