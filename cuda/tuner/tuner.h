// Chooses the engine for a problem.
#pragma once

#include "tuner/search.h"

namespace jcc {

// As another device of its kind chose, or from the disk cache, or by timing, or by rule where the
// problem forbids timing. Throws with the problem and each engine's reason if none works.
Choice choose_engine(Device& device, const Problem& problem);

}  // namespace jcc
