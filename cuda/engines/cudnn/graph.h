// cuDNN's graphs and plans. The frontend's headers are slow to compile, so they stay in the .cc.
#pragma once

#include "engines/engine.h"

namespace jcc {

// Whether a plan's tensors are channel-first, as cuDNN's float64 engines want them.
inline bool runs_channel_first(const Problem& problem) { return problem.dtype == Dtype::kFloat64; }

// Where configurations come from. For many grouped problems heuristic A offers nothing fast, though
// what it offers for a single group runs them all. For about one large layer in fifty neither has a
// tensor-core engine that fits the workspace, and then those of a typical layer are tried.
// Heuristic B crashes on some problems in cuDNN 9.19, so it is asked only for a forced engine that
// no other list has.
enum class CudnnList { kHeuristicA, kOneGroup, kTypical, kFallback, kHeuristicB };

struct CudnnConfig {
  std::string tag;  // The engine and its knobs, as "eng7_k2=1".
  CudnnList list;
  int index;      // Its place in that list.
  bool compiles;  // Building it runs a compiler.
  bool tensor_cores;
};

// A card that need not be in this machine. cuDNN's heuristics answer for it without a GPU.
struct DescribedCard {
  int architecture;
  std::string properties;  // cuDNN's JSON for CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION.
};

// Whether a graph can hold every step of the epilogue.
bool cudnn_has_steps(const Problem& problem);

// The configurations whose numerics and workspace suit the problem, in cuDNN's order.
// Here w is always (K, *window, C / groups).
std::vector<CudnnConfig> cudnn_configs(Device& device, const Problem& problem,
                                       Rejections& rejections);
std::vector<CudnnConfig> cudnn_configs(const DescribedCard& card, const Problem& problem,
                                       Rejections& rejections);
std::unique_ptr<Engine> build_cudnn_plan(Device& device, const Problem& problem,
                                         const CudnnConfig& config);
std::unique_ptr<Engine> restore_cudnn_plan(Device& device, const Problem& problem,
                                           const std::string& saved);

}  // namespace jcc
