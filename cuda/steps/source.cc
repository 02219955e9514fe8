#include "steps/source.h"

#include <algorithm>
#include <cstring>
#include <sstream>

namespace jcc {
namespace {

std::string buffer_type(const Problem& p, const Step& step, Role role) {
  constexpr std::array kExtents = {"NONE", "CHANNEL", "SAMPLE", "FULL"};
  if (step.extent == Extent::kNone || !p.has(role)) return "Buffer<NONE, Element>";
  return std::string("Buffer<") + kExtents[int(step.extent)] + ", " + name(p.type(role)) + ">";
}

std::string list_type(const Problem& p, const std::vector<Step>& steps, int first = 0) {
  std::ostringstream text;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    int64_t bits;  // A template cannot take a double.
    std::memcpy(&bits, &step.constant, sizeof bits);
    text << (i ? ", " : "") << "Step<" << step.kind << "_step, "
         << buffer_type(p, step, operand_of(first + i)) << ", "
         << buffer_type(p, step, gradient_of(first + i)) << ", " << step.pulls_back << ", "
         << step.at_output << ", " << int32_t(bits >> 32) << ", " << int32_t(bits) << ">";
  }
  return "List<" + text.str() + ">";
}

}  // namespace

KernelSource source_with_steps(const std::string& file, const Problem& p, bool on_tensor_cores) {
  Problem to_dx = p.input_gradient();
  if (p.op != Op::kBackward) to_dx.epilogue.clear();
  return KernelSource(file, p.dtype)
      .define("RESULT", name(p.values().dtype))
      .define("PROLOGUE", list_type(p, p.prologue, p.epilogue.size()))
      .define("EPILOGUE", list_type(p, p.epilogue))
      .define("GATE", list_type(p, p.gate))
      .define("STEPS_TO_DX", list_type(to_dx, to_dx.epilogue))
      .constant("KEEPS", p.forward() && (p.saved_at >= 0 || (p.has(kGated) && p.has(p.result()))))
      .constant("IN_TF32", on_tensor_cores && p.dtype == Dtype::kFloat32)
      .constant("SAVED_AT", p.saved_at);
}

Addresses addresses_from(Role first, const std::array<CUdeviceptr, kRoleCount>& buffers) {
  Addresses addresses;
  std::copy_n(buffers.begin() + first, kMaxSteps, addresses.begin());
  return addresses;
}

}  // namespace jcc
