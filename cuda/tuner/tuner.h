// Chooses the engine for a problem.
#pragma once

#include "engines/engine.h"

namespace jcc {

struct Choice {
  std::string name;
  std::unique_ptr<Engine> engine;
  double microseconds = 0;  // 0 when it was not timed.
};

// As another device of its kind chose, or from the disk cache, or by timing, or by rule where the
// problem forbids timing. Throws with the problem and each engine's reason if none works.
Choice choose_engine(Device& device, const Problem& problem);

struct Finding {
  std::string name;
  double microseconds;
  std::string fault;  // Empty if it ran and was right.
};

// Times and checks every engine that the tuner would time, and says why others were left out, for
// the names that start with `prefix`.
std::vector<Finding> survey(Device& device, const Problem& problem, const std::string& prefix);

}  // namespace jcc
