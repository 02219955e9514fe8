#pragma once

#include "engines/cudnn/graph.h"

namespace jcc {

// What the `cudnn` family would offer the tuner on that card. Needs no GPU.
std::vector<CudnnConfig> bare_configs(const DescribedCard& card, const Problem& problem,
                                      Rejections& rejections);

}  // namespace jcc
