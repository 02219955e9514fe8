// What a custom call asks for. It travels as the JSON attribute `problem`, whose format
// docs/design.md describes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace jcc {

enum class Op { kFprop, kDgrad, kWgrad, kBiasGrad, kBackward };
enum class Dtype { kBfloat16, kFloat16, kFloat32, kFloat64 };

// x, w and y are named as in the forward convolution, so dgrad reads kY and writes kX.
// kZ is the pre-activation as a result of fprop and dgrad, and its gradient as one of bias_grad.
enum Role { kX, kW, kY, kBias, kZ, kSaved, kDx, kDw, kDbias, kWorkspace, kRoleCount };

struct Axis {
  int64_t x = 1, y = 1, window = 1, stride = 1, dilation = 1, pad_low = 0;

  int64_t reach() const { return (window - 1) * dilation + 1; }
  // Of the amounts that give `y` outputs, the one nearest to pad_low: more engines take even
  // padding.
  int64_t pad_high() const;
};

struct Operand {
  Role role;
  std::vector<int64_t> shape;

  int64_t elements() const;
};

struct Problem {
  Op op = Op::kFprop;
  Dtype dtype = Dtype::kFloat32;
  int64_t batch = 1, channels = 1, features = 1, groups = 1;
  int64_t copies = 1;  // A wgrad gives a dw for each of this many equal runs of the batch.
  int rank = 1;
  std::array<Axis, 3> axes;  // The last `rank` are real.

  std::string activation = "identity";
  bool bias = false;
  bool bias_grad = false;
  bool keep_preactivation = false;
  bool recompute = false;
  bool transposed = false;  // A backward call is that of a dgrad: kY and kX trade shapes.

  bool taps_major = false;       // w is (*window, C / groups, K), not (K, *window, C / groups).
  bool isolated_groups = false;  // A NaN must stay in its group.
  int64_t alignment = 16;
  int64_t workspace = 0;

  bool tf32 = false;
  bool kernels = false;
  bool autotune = false;
  bool deterministic = false;
  std::string engine;

  // Throws std::invalid_argument for anything that is not a well-formed problem.
  static Problem parse(std::string_view text);
  std::string json() const;

  int64_t item_size() const;
  int64_t taps() const;
  bool strided() const { return axes[0].stride > 1 || axes[1].stride > 1 || axes[2].stride > 1; }
  bool has_activation() const { return activation != "identity"; }
  bool has_epilogue() const { return bias || has_activation(); }
  bool depthwise() const { return groups == channels; }
  // The main result of fprop, dgrad and wgrad.
  Role result() const { return op == Op::kFprop ? kY : op == Op::kDgrad ? kX : kW; }
  // The bare convolution of the same geometry.
  Problem linear(Op part) const;

  Operand operand(Role role) const;
  int64_t bytes(Role role) const { return operand(role).elements() * item_size(); }
  // The call's buffers in order, without their leading slice axis. The workspace follows outputs().
  std::vector<Operand> inputs() const;
  std::vector<Operand> outputs() const;
};

const char* name(Op op);
const char* name(Dtype dtype);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
// Parts of a workspace start on the boundary that cuDNN wants for a whole one.
constexpr int64_t aligned(int64_t bytes) { return ceil_div(bytes, 256) * 256; }

}  // namespace jcc
