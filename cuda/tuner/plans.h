// The engine chosen for each problem on each device. Plans are never dropped, because CUDA graphs
// that XLA holds refer to their kernels.
#pragma once

#include "tuner/tuner.h"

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
// A finished plan, on `device` or on any if that is null. Null if there is none.
const Plan* finished_plan(const Device* device, std::string_view problem);
// Planning threads must not outlive the libraries that they call.
void wait_for_planning();

}  // namespace jcc
