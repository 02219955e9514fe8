// An opaque CPU custom call that hands its buffers to a function that the tests set.
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// `layout` holds, for each buffer, its address, its rank and its sizes. Returns an error or null.
using Solver = const char* (*)(const char* problem, int operands, int results,
                               const int64_t* layout);

static Solver solver;

extern "C" void set_solver(Solver function) { solver = function; }

static ffi::Error run(ffi::RemainingArgs args, ffi::RemainingRets results,
                      std::string_view problem) {
  std::vector<int64_t> layout;
  auto add = [&](const ffi::AnyBuffer& buffer) {
    layout.push_back(reinterpret_cast<int64_t>(buffer.untyped_data()));
    layout.push_back(buffer.dimensions().size());
    layout.insert(layout.end(), buffer.dimensions().begin(), buffer.dimensions().end());
  };
  for (size_t i = 0; i < args.size(); ++i) add(*args.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) add(**results.get<ffi::AnyBuffer>(i));
  const char* error =
      solver(std::string(problem).c_str(), args.size(), results.size(), layout.data());
  return error ? ffi::Error::Internal(error) : ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    stand_in, run,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("problem"));
