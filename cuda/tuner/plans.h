// The plans of this process.
#pragma once

#include "engines/plan.h"

namespace jcc {

// A finished plan, on `device` or on any if that is null. Null if there is none.
const Plan* finished_plan(const Device* device, std::string_view problem);
// Planning threads must not outlive the libraries that they call.
void wait_for_planning();

}  // namespace jcc
