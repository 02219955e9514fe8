// Hands a problem's steps to a kernel that includes steps.cuh.
#pragma once

#include "runtime/kernel.h"

namespace jcc {

KernelSource source_with_steps(const std::string& file, const Problem& problem,
                               bool on_tensor_cores = false);

// As Addresses in steps.cuh.
using Addresses = std::array<CUdeviceptr, kMaxSteps>;
Addresses addresses_from(Role first, const std::array<CUdeviceptr, kRoleCount>& buffers);

}  // namespace jcc
