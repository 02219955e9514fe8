// How much more to compile for a problem: in proportion to the time that might be saved.
#pragma once

#include "engines/engine.h"

namespace jcc {

// Those of the timed candidates that may challenge an engine which takes these microseconds.
std::vector<Candidate> worth_trying(const Device& device, const Problem& problem,
                                    double microseconds, std::vector<Candidate> candidates);

}  // namespace jcc
