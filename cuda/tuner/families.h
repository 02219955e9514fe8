// The engines that a problem is offered, with the likeliest winner first.
#pragma once

#include "engines/engine.h"

namespace jcc {

std::vector<const Family*> families_of(const Problem& problem);
// By tier, and then by family.
std::vector<Candidate> all_candidates(Device& device, const Problem& problem,
                                      Rejections& rejections);

}  // namespace jcc
