// What a custom call asks for. It travels as the JSON attribute `problem`, whose format
// docs/formats.md describes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace jcc {

enum class Op { kFprop, kDgrad, kWgrad, kBiasGrad, kBackward, kNorm, kNormBackward };
enum class Dtype { kBfloat16, kFloat16, kFloat32, kFloat64 };
enum class Extent { kNone, kChannel, kSample, kFull };

constexpr int kMaxSteps = 6;

// x, w and y are named as in the forward convolution, so dgrad reads kY and writes kX. kSaved is
// the epilogue's value at `saved_at`, and kDz the gradient of the epilogue's input.
enum Role {
  kX,
  kW,
  kY,
  kSaved,
  kDx,
  kDw,
  kDz,
  kCarried,  // What a backward call adds to dx.
  kMoments,  // The sums of the result over positions, and then those of its squares.
  kGated,    // The gate's product, with half of the result's channels.
  kWorkspace,
  kOperand,                          // One for each step of the epilogue, then of the prologue,
  kGradient = kOperand + kMaxSteps,  // and their gradients.
  kRoleCount = kGradient + kMaxSteps
};
constexpr Role operand_of(int step) { return Role(kOperand + step); }
constexpr Role gradient_of(int step) { return Role(kGradient + step); }

struct Axis {
  int64_t x = 1, y = 1, window = 1, stride = 1, dilation = 1, pad_low = 0;

  int64_t reach() const { return (window - 1) * dilation + 1; }
  // Of the amounts that give `y` outputs, the one nearest to pad_low: more engines take even
  // padding.
  int64_t pad_high() const;
};

// As Step in _model/steps.py.
struct Step {
  std::string kind;
  double constant = 0;
  Extent extent = Extent::kNone;
  bool pulls_back = false, at_output = false;

  bool adds() const { return kind == "add"; }
};

struct Port {
  Role role;
  Dtype dtype;
};

struct Operand : Port {
  std::vector<int64_t> shape;

  int64_t elements() const;
  int64_t bytes() const;
};

struct Problem {
  Op op = Op::kFprop;
  Dtype dtype = Dtype::kFloat32;  // Of the tensors that are multiplied.
  int64_t batch = 1, channels = 1, features = 1, groups = 1;
  int64_t copies = 1;  // A wgrad gives a dw for each of this many equal runs of the batch.
  int rank = 1;
  std::array<Axis, 3> axes;  // The last `rank` are real.

  // The call's buffers in order. The workspace follows the outputs.
  std::vector<Port> input_ports, output_ports;
  std::vector<Step> prologue, epilogue;
  std::vector<Step> gate;     // None, or one for each half of the result's channels.
  std::vector<Step> made_by;  // x is this step's result, and a backward's dx takes its derivative.
  Role prologue_of = kX;
  int saved_at = -1;        // Value 0 is the convolution's, and value i + 1 the result of step i.
  bool transposed = false;  // A backward call is that of a dgrad: kY and kX trade shapes.
  bool by_line = false;     // An operand by sample has a row for each line of pixels instead.
  Extent moments = Extent::kNone;
  // A norm divides each row by the root of its mean square plus epsilon.
  bool centres = false;  // It subtracts the row's mean first.
  bool clamps = false;   // Epsilon is a lower bound instead.
  double epsilon = 0;

  bool taps_major = false;       // w is (*window, C / groups, K), not (K, *window, C / groups).
  bool isolated_groups = false;  // A NaN must stay in its group.
  int64_t alignment = 16;        // Bytes, for `dtype`. A wider buffer has as many elements.
  int64_t workspace = 0;

  std::vector<std::string> families;  // In the order of preference when nothing is timed.
  bool tf32 = false;
  bool autotune = false;
  bool deterministic = false;
  std::string engine;

  // Takes any version. Throws std::invalid_argument for anything that is not a well-formed problem.
  static Problem parse(std::string_view text);
  std::string json() const;

  int64_t item_size() const;
  int64_t taps() const;
  bool strided() const { return axes[0].stride > 1 || axes[1].stride > 1 || axes[2].stride > 1; }
  // Whether a launch takes about as long as its work, so that engines differ little.
  bool small() const;
  bool timed() const { return autotune && !deterministic; }
  bool on_tensor_cores() const { return item_size() == 2 || (dtype == Dtype::kFloat32 && tf32); }
  bool depthwise() const { return groups == channels; }
  bool forward() const { return op == Op::kFprop || op == Op::kDgrad; }
  // Whether it makes x, y or dx. A first layer's backward does not.
  bool writes() const { return forward() || has(kDx); }
  bool normalises() const { return op == Op::kNorm || op == Op::kNormBackward; }
  // The main result of fprop, dgrad and wgrad.
  Role result() const { return op == Op::kFprop ? kY : op == Op::kDgrad ? kX : kW; }
  bool offers(std::string_view family) const;
  // Whether the route expects this family to beat cuDNN.
  bool favours(std::string_view family) const;

  bool has(Role role) const;
  Dtype type(Role role) const;
  bool wide(Role role) const { return type(role) != dtype; }
  // Whether the epilogue does more than add, so that dz is not dy.
  bool has_activation() const;
  // Whether a kernel's sums can start from the first step's operand.
  bool starts_from_bias() const;
  // The prologue's have a row for each sample.
  Role input_operand(int step) const { return operand_of(epilogue.size() + step); }
  bool has_input_operands() const;
  bool sums_bias() const { return has(gradient_of(0)); }
  int steps_to_dx() const {
    return op == Op::kBackward ? prologue.size() + has(kCarried) + made_by.size() : 0;
  }
  bool recomputes() const { return op == Op::kBackward && has_activation() && !has(kSaved); }
  // Of the full-size operands of the epilogue, for one position of one channel.
  int64_t full_operand_bytes() const;
  // The bare convolution of the same geometry.
  Problem linear(Op part) const;

  // The dgrad of a backward call, with the steps that lead on to dx.
  Problem input_gradient() const;
  // Of an operand by sample, and the pixels that share each of them.
  int64_t operand_rows() const;
  int64_t sample_pixels() const;
  int64_t moment_rows() const { return moments == Extent::kSample ? batch : 1; }

  // Without the leading slice axis.
  Operand operand(Role role) const;
  Operand values() const { return operand(op == Op::kDgrad ? kX : kY); }  // The epilogue's.
  int64_t bytes(Role role) const { return operand(role).bytes(); }
  std::vector<Operand> inputs() const;
  std::vector<Operand> outputs() const;
};

// The role in a backward call of the operand of a step of its `input_gradient`.
inline Role operand_back(const Step& step) { return step.adds() ? kCarried : kX; }

const char* name(Op op);
const char* name(Dtype dtype);
std::string name(Role role);
constexpr int64_t size_of(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
// Parts of a workspace start on the boundary that cuDNN wants for a whole one.
constexpr int64_t aligned(int64_t bytes) { return ceil_div(bytes, 256) * 256; }

}  // namespace jcc
