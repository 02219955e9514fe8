// The engine chosen for a problem on a device. An engine made of others gets them here, from the
// tuner. Plans are never dropped, because CUDA graphs that XLA holds refer to their kernels.
#pragma once

#include "engines/engine.h"

namespace jcc {

struct Plan {
  Problem problem;
  std::vector<Operand> inputs, outputs;
  std::string name;
  std::unique_ptr<Engine> engine;
  double microseconds;
};

// Returns at once; the problem is planned on another thread unless it is known.
void start_planning(Device& device, std::string_view problem);
// Waits for the plan. A failure is thrown and forgotten, so that the next call tries again.
const Plan& plan_for(Device& device, std::string_view problem);

}  // namespace jcc
