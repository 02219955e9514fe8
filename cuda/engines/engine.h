// An engine is one way to run a problem. A family offers engines to the tuner.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "problem/problem.h"
#include "runtime/device.h"
#include "runtime/kernel.h"

namespace jcc {

// Device addresses by Role; 0 where the problem has no such operand.
using Buffers = std::array<CUdeviceptr, kRoleCount>;

struct Plan;

class Engine {
 public:
  virtual ~Engine() = default;
  // Only enqueues work, so that it can be captured: no allocation, compilation or waiting.
  virtual void run(CUstream stream, const Buffers& buffers) const = 0;
  virtual int64_t workspace() const = 0;
  // What Family::restore needs to make this engine again without compiling.
  virtual std::string save() const { return ""; }
  // The other problems' plans that it runs.
  virtual std::vector<const Plan*> delegates() const { return {}; }
};

enum class Tier {
  kTimed,     // The first is the rule's choice, and the others are its rivals.
  kFallback,  // Tried when nothing above works.
  kLastResort
};

struct Candidate {
  std::string name;  // "family:variant"
  Tier tier;
  std::function<std::unique_ptr<Engine>()> build;  // Throws the reason if it cannot.
  std::vector<KernelSource> kernels;               // Ours, which building compiles.
  std::vector<Problem> parts;                      // The problems that building plans.
  double effort = parts.empty() ? 1 : 2;           // To build it, where a kernel takes 1.
};

inline bool starts_with(const std::string& text, const std::string& prefix) {
  return text.compare(0, prefix.size(), prefix) == 0;
}

// "engine: why it was not used", for the error when nothing works.
using Rejections = std::vector<std::string>;

struct Family {
  const char* name;
  // Most promising first.
  std::vector<Candidate> (*candidates)(Device&, const Problem&, Rejections&);
  // Null where building again is cheap.
  std::unique_ptr<Engine> (*restore)(Device&, const Problem&, const std::string& saved);
  bool gives_moments = false, gives_gate = false;
};

extern const Family kStencilFamily, kBandedFamily, kHopperFamily, kStreamedFamily, kCudnnFamily,
    kCudnnFusedFamily, kSeparateFamily, kSplitFamily, kStackedFamily, kSummedFamily, kGatingFamily,
    kDirectFamily;

}  // namespace jcc
