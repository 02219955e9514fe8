// Builds, times and checks a problem's candidates.
#pragma once

#include <optional>

#include "engines/engine.h"

namespace jcc {

struct Choice {
  std::string name;
  std::unique_ptr<Engine> engine;
  double microseconds = 0;  // 0 when it was not timed.
};

// The first candidate that is right, so that an untimed choice is repeatable. If the problem may
// be timed, as many later ones challenge it as its distance from the floor is worth.
std::optional<Choice> search(Device& device, const Problem& problem,
                             const std::vector<Candidate>& candidates, Rejections& rejections);
// Neither timed nor checked.
std::optional<Choice> first_that_builds(Device& device, const Problem& problem,
                                        const std::vector<Candidate>& candidates,
                                        Rejections& rejections);

struct Finding {
  std::string name;
  double microseconds;
  std::string fault;  // Empty if it ran and was right.
};

// Times and checks every engine that the tuner would time, and says why others were left out, for
// the names that start with `prefix`.
std::vector<Finding> survey(Device& device, const Problem& problem, const std::string& prefix);

}  // namespace jcc
