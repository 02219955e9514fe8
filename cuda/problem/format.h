// What reading a problem's JSON takes. The JSON header is slow to compile, so it stays in here.
#pragma once

#include <cudnn_frontend/thirdparty/nlohmann/json.hpp>

#include "problem/problem.h"

namespace jcc {

// The same call, in version 2.
nlohmann::json from_version_1(const nlohmann::json& old);

}  // namespace jcc
