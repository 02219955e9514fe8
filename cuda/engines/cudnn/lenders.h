// The problems whose configurations are borrowed where cuDNN's heuristic has no good ones.
#pragma once

#include <algorithm>

#include "engines/cudnn/graph.h"

namespace jcc {

inline Problem one_group_of(Problem p) {
  p.channels /= p.groups, p.features /= p.groups, p.groups = 1;
  return p;
}

// The same pass and dtypes, in the middle of a ResNet.
inline Problem typical_layer_like(Problem p, int groups) {
  p.batch = 32, p.channels = p.features = 128, p.groups = groups;
  for (int i = p.rank < 3; i < 3; ++i) p.axes[i] = {28, 28, 3, 1, 1, 1};
  p.rank = std::max(p.rank, 2);
  return p;
}

inline bool lacks_tensor_cores(const Problem& p, const std::vector<CudnnConfig>& configs) {
  auto uses_them = [](const CudnnConfig& config) { return config.tensor_cores; };
  return p.on_tensor_cores() && p.epilogue.empty() && !p.depthwise() &&
         std::none_of(configs.begin(), configs.end(), uses_them);
}

}  // namespace jcc
