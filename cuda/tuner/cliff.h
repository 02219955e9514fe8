#pragma once

#include "tuner/tuner.h"

namespace jcc {

// Warns, once for each layer, of a choice that is far above what the device could do.
void warn_if_slow(const Device& device, const Problem& problem, const Choice& choice);

}  // namespace jcc
