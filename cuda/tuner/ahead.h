// Compiles a program's kernels into the disk cache while XLA compiles the program. Nothing is
// loaded on the card or timed, which would disturb XLA's own tuning.
#pragma once

#include <string>

namespace jcc {

// Returns at once. Whatever fails is left for planning to report.
void compile_ahead(int ordinal, std::string problem);
// Drops what has not begun, since planning knows better what it needs.
void stop_compiling_ahead();
void wait_for_compiling_ahead();

}  // namespace jcc
