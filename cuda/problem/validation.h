#pragma once

#include <stdexcept>

#include "problem/problem.h"

namespace jcc {

inline void require(bool holds, const std::string& what) {
  if (!holds) throw std::invalid_argument(what);
}

// Throws unless the engines can take the problem's sizes, steps and buffers at their word.
void validate(const Problem& problem);

}  // namespace jcc
