// The plans of this process.
#pragma once

#include "engines/plan.h"

namespace jcc {

// Notes that a program will need the plan. Nothing is started, so nothing is allocated.
void announce(Device& device, std::string_view problem);
// Starts all that was announced, so that a model's problems compile side by side. Then waits for
// this problem's plan on every device that needs one, so that replicas go on together.
const Plan& plan_with_replicas(Device& device, std::string_view problem);

// Of the plans that were asked for since none was last under way.
struct Progress {
  int finished, total;
  double seconds;
};
Progress planning_progress();

// A finished plan, on `device` or on any if that is null. Null if there is none.
const Plan* finished_plan(const Device* device, std::string_view problem);
// Planning threads must not outlive the libraries that they call.
void wait_for_planning();

}  // namespace jcc
