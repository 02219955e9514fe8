// Engines that cuDNN offers and that must not run. The tuner's check would miss a rare fault, and
// could not recover from a bad memory access.
#pragma once

#include "problem/problem.h"

namespace jcc {

struct Erratum {
  Op op;
  int engine;
  int64_t first_version, fixed_version;  // As cudnnGetVersion gives them.
  bool (*applies)(const Problem&, int architecture);
  const char* fault;
  const char* source;
};

// Null if nothing is known against the configuration with this tag, in this version of cuDNN.
const Erratum* find_erratum(const Problem& problem, const std::string& tag, int architecture,
                            int64_t version);

}  // namespace jcc
