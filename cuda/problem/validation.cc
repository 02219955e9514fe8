#include "problem/validation.h"

#include <algorithm>
#include <set>

namespace jcc {
namespace {

constexpr int64_t kMaxSize = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxNormChannels = 1024;  // A warp holds a row in its registers.

bool in_range(int64_t size) { return size >= 1 && size <= kMaxSize; }

void validate_sizes(const Problem& p) {
  require(in_range(p.batch) && in_range(p.channels) && in_range(p.features) && in_range(p.groups),
          "batch, channels, features and groups must be from 1 to 2^31 - 1");
  require(p.channels % p.groups == 0 && p.features % p.groups == 0,
          "groups must divide channels and features");
  require(p.workspace >= 0, "workspace must not be negative");
  require(p.alignment >= p.item_size() && 16 % p.alignment == 0, "alignment must divide 16");
  require(p.copies == 1 || (p.op == Op::kWgrad && p.taps_major && p.groups == 1 && p.copies > 1 &&
                            p.batch % p.copies == 0 && p.channels * p.item_size() % 16 == 0 &&
                            p.features * p.item_size() % 16 == 0 && p.alignment == 16),
          "copies must divide the batch of an aligned, ungrouped, taps-major wgrad");
  if (p.op == Op::kBiasGrad) {
    require(p.rank == 1 && p.axes[2].y >= 1, "bias_grad takes one positive row count");
    return;
  }
  if (p.normalises()) {
    require(
        p.rank == 1 && p.axes[2].y >= 1 && p.axes[2].x == p.axes[2].y && p.channels == p.features &&
            p.features <= kMaxNormChannels && p.features * p.item_size() % 16 == 0 &&
            p.alignment == 16 && p.dtype != Dtype::kFloat64 && p.saved_at < 0,
        "a norm takes aligned rows of up to 1024 channels, in 16 or 32 bits, and saves nothing");
    return;
  }
  for (const Axis& a : p.axes) {
    require(in_range(a.x) && in_range(a.y) && in_range(a.window) && in_range(a.stride) &&
                in_range(a.dilation) && in_range(a.reach()),
            "sizes, strides and dilations must be from 1 to 2^31 - 1");
    require(
        a.pad_low >= 0 && a.pad_low <= kMaxSize && a.pad_high() >= 0 && a.pad_high() <= kMaxSize,
        "the sizes imply padding that is negative or above 2^31 - 1");
  }
  for (Role role : {kX, kW, kY}) {
    double elements = 1;
    for (int64_t size : p.operand(role).shape) elements *= size;
    require(elements <= kMaxSize, "a slice holds more than 2^31 - 1 elements");
  }
}

void validate_steps(const Problem& p) {
  for (const auto* steps : {&p.prologue, &p.epilogue, &p.gate, &p.made_by}) {
    require(steps->size() <= kMaxSteps, "a list has too many steps");
    for (const Step& step : *steps) {
      // The name is pasted into kernel source, where an unknown one fails to compile.
      require(!step.kind.empty() && step.kind.find_first_not_of(
                                        "abcdefghijklmnopqrstuvwxyz0123456789_") == step.kind.npos,
              "a step's kind must be a lower-case name");
      bool has_room = p.epilogue.size() + (&step - steps->data()) < kMaxSteps;
      require(steps == &p.epilogue || step.extent == Extent::kNone ||
                  (step.extent == Extent::kSample && p.op == Op::kFprop && has_room),
              "only an fprop's prologue takes operands, by sample, up to the sixth of all steps");
      require(!step.pulls_back || (p.forward() && step.extent == Extent::kFull),
              "pulls_back is for fprop and dgrad, with a full operand");
      require(!step.at_output || step.pulls_back, "at_output is for a step that pulls back");
    }
  }
  require(p.op != Op::kWgrad || p.epilogue.empty(), "wgrad takes no epilogue");
  bool one_pass = p.op == Op::kBackward && p.prologue.size() == 1 && !p.transposed;
  bool takes_x = p.op == Op::kFprop || p.op == Op::kWgrad || (one_pass && !p.recomputes());
  bool takes_y = p.op == Op::kDgrad || p.op == Op::kWgrad;
  require(p.prologue.empty() || (p.prologue_of == kX ? takes_x : p.prologue_of == kY && takes_y),
          "the prologue must be of a convolution's x or y operand");
  require(p.saved_at >= -1 && p.saved_at + p.forward() <= int(p.epilogue.size()),
          "saved_at is not one of the epilogue's values");
  require(!p.transposed || (p.op == Op::kBackward && !p.recomputes()),
          "transposed is for backward, with the saved value");
  auto by_matrix = [](const Step& s) {
    return s.extent == Extent::kNone || s.extent == Extent::kSample;
  };
  require(p.normalises() ? std::all_of(p.epilogue.begin(), p.epilogue.end(), by_matrix)
                         : !p.centres && !p.clamps && p.epsilon == 0,
          "centres, clamps and epsilon are for a norm, whose operands have a row for each sample");
  require(!p.by_line || (p.forward() && p.moments == Extent::kNone && !p.has_input_operands() &&
                         !p.offers("stencil") && !p.offers("banded")),
          "by_line is for the epilogue of a dense fprop or dgrad without moments");
  require(p.made_by.empty() || (p.made_by.size() == 1 && p.has(kDx) && p.prologue.empty()),
          "made_by is one step, of a backward with dx and no prologue");
  require(p.moments == Extent::kNone ||
              (p.moments != Extent::kFull && p.forward() && !p.has_activation() && p.saved_at < 0 &&
               p.dtype != Dtype::kFloat64 && p.type(kMoments) == Dtype::kFloat32),
          "moments are float32, by channel or sample, of an fprop or dgrad whose steps only add");
}

void validate_gate(const Problem& p) {
  if (p.gate.empty()) return;
  require(
      p.gate.size() == 2 && p.gate[0].extent == Extent::kNone && p.gate[1].extent == Extent::kNone,
      "a gate has two steps without operands");
  require(p.forward() && p.groups == 1 && !p.has_activation() && p.saved_at < 0 &&
              p.moments == Extent::kNone && !p.wide(p.result()),
          "a gate follows a dense fprop or dgrad whose steps only add, with no other results");
  require(p.alignment == 16 && p.values().shape.back() * p.item_size() % 128 == 0,
          "each half of a gate's channels must take a multiple of 64 bytes, in aligned slices");
}

using Roles = std::set<Role>;

void validate_ports(const Problem& p, const std::vector<Port>& ports, Roles needed,
                    Roles optional) {
  for (auto [role, dtype] : ports) {
    require(needed.erase(role) || optional.erase(role), name(role) + " has no place there");
    bool is_pass = p.op == Op::kBiasGrad || p.normalises();
    bool of_values = role == kSaved || role == (is_pass ? kY : p.result());
    bool may_be_wide =
        role >= kOperand || role == kDw || role == kMoments || (of_values && p.op != Op::kBackward);
    require(dtype == p.dtype || (may_be_wide && p.item_size() == 2 && dtype == Dtype::kFloat32),
            name(role) + " cannot be " + name(dtype));
  }
  if (!needed.empty()) require(false, name(*needed.begin()) + " is missing");
}

void validate_buffers(const Problem& p) {
  Roles operands, gradients;
  for (size_t i = 0; i < p.epilogue.size(); ++i) {
    const Step& step = p.epilogue[i];
    bool is_bias = i == 0 && step.adds() && step.extent == Extent::kChannel;
    if (step.extent == Extent::kNone || (p.op == Op::kBackward && !is_bias)) continue;
    operands.insert(operand_of(i));
    if (p.op == Op::kBackward || step.extent != Extent::kChannel || p.batch == 1)
      gradients.insert(gradient_of(i));
  }
  Roles saved = p.saved_at >= 0 ? Roles{kSaved} : Roles{};
  if (p.op == Op::kBiasGrad) {
    (saved.empty() ? saved : operands).insert(kY), gradients.insert(kDz);
    validate_ports(p, p.input_ports, saved, operands);
    validate_ports(p, p.output_ports, {}, gradients);
  } else if (p.normalises()) {
    bool forward = p.op == Op::kNorm;
    Role result = forward ? kY : kDx;
    operands.insert({kX, forward ? kX : kY});
    validate_ports(p, p.input_ports, operands, {});
    validate_ports(p, p.output_ports, {result}, forward ? Roles{} : gradients);
    require(p.output_ports[0].role == result, "the main result must come first");
  } else if (p.op == Op::kBackward) {
    operands.merge(saved);
    operands.insert(kCarried);
    validate_ports(p, p.input_ports, p.has(kDx) ? Roles{kY, kX, kW} : Roles{kY, kX}, operands);
    gradients.insert(kDx);
    validate_ports(p, p.output_ports, {kDw}, gradients);
    require(p.has(kDx) || !(p.transposed || p.recomputes() || p.has(kCarried)),
            "without dx, a backward is that of an fprop, with the saved value and nothing carried");
    require(!p.recomputes() || p.saved_at == 0, "only value 0 can be recomputed");
  } else {
    for (const Port& port : p.linear(p.op).input_ports) operands.insert(port.role);
    for (size_t i = 0; i < p.prologue.size(); ++i) {
      if (p.prologue[i].extent != Extent::kNone) operands.insert(p.input_operand(i));
    }
    bool gated = !p.gate.empty();
    saved.insert(gated ? kGated : p.result());
    if (p.moments != Extent::kNone) saved.insert(kMoments);
    validate_ports(p, p.input_ports, operands, {});
    validate_ports(p, p.output_ports, saved, gated ? Roles{p.result()} : Roles{});
    require(p.output_ports[0].role == (gated ? kGated : p.result()),
            "the main result must come first");
  }
  require(p.op == Op::kBiasGrad || !p.has(kSaved) || p.type(kSaved) == p.values().dtype,
          "saved must be typed as the result");
}

}  // namespace

void validate(const Problem& problem) {
  validate_sizes(problem);
  validate_steps(problem);
  validate_gate(problem);
  validate_buffers(problem);
}

}  // namespace jcc
