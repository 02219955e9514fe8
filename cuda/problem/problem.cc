#include "problem/problem.h"

#include <algorithm>
#include <cctype>
#include <cudnn_frontend/thirdparty/nlohmann/json.hpp>
#include <stdexcept>

namespace jcc {
namespace {

constexpr int kVersion = 1;
constexpr int64_t kMaxSize = (int64_t{1} << 31) - 1;
constexpr std::array kOpNames = {"fprop", "dgrad", "wgrad", "bias_grad", "backward"};
constexpr std::array kDtypeNames = {"bfloat16", "float16", "float32", "float64"};

template <typename Owner, typename Value>
using Fields = std::initializer_list<std::pair<const char*, Value Owner::*>>;

const Fields<Problem, int64_t> kNumbers = {
    {"batch", &Problem::batch},         {"channels", &Problem::channels},
    {"features", &Problem::features},   {"groups", &Problem::groups},
    {"alignment", &Problem::alignment}, {"workspace", &Problem::workspace},
    {"copies", &Problem::copies}};
const Fields<Problem, bool> kFlags = {{"bias", &Problem::bias},
                                      {"bias_grad", &Problem::bias_grad},
                                      {"keep_preactivation", &Problem::keep_preactivation},
                                      {"recompute", &Problem::recompute},
                                      {"transposed", &Problem::transposed},
                                      {"taps_major", &Problem::taps_major},
                                      {"isolated_groups", &Problem::isolated_groups},
                                      {"tf32", &Problem::tf32},
                                      {"kernels", &Problem::kernels},
                                      {"autotune", &Problem::autotune},
                                      {"deterministic", &Problem::deterministic}};
const Fields<Axis, int64_t> kAxisFields = {
    {"x_size", &Axis::x},       {"y_size", &Axis::y},          {"window", &Axis::window},
    {"strides", &Axis::stride}, {"dilation", &Axis::dilation}, {"pad_low", &Axis::pad_low}};

void require(bool holds, const std::string& what) {
  if (!holds) throw std::invalid_argument(what);
}

template <typename Enum, typename Names>
Enum by_name(const Names& names, const std::string& value) {
  auto found = std::find(names.begin(), names.end(), value);
  require(found != names.end(), "unknown name '" + value + "'");
  return static_cast<Enum>(found - names.begin());
}

Problem from_json(const nlohmann::json& json) {
  require(json.at("version") == kVersion, "it has format version " + json.at("version").dump() +
                                              " and this build reads " + std::to_string(kVersion) +
                                              "; reinstall or upgrade jax_cudnn_conv");
  Problem p;
  p.op = by_name<Op>(kOpNames, json.at("op"));
  p.dtype = by_name<Dtype>(kDtypeNames, json.at("dtype"));
  p.activation = json.value("activation", p.activation);
  p.engine = json.value("engine", p.engine);
  for (auto [key, field] : kNumbers) p.*field = json.value(key, p.*field);
  for (auto [key, field] : kFlags) p.*field = json.value(key, p.*field);
  p.rank = static_cast<int>(json.at("y_size").size());
  require(p.rank >= 1 && p.rank <= 3, "there must be 1 to 3 spatial axes");
  for (auto [key, field] : kAxisFields) {
    if (!json.contains(key)) continue;
    auto values = json.at(key).get<std::vector<int64_t>>();
    require(values.size() == size_t(p.rank), std::string(key) + " has the wrong length");
    for (int i = 0; i < p.rank; ++i) p.axes[3 - p.rank + i].*field = values[i];
  }
  return p;
}

void validate(const Problem& p) {
  auto in_range = [](int64_t size) { return size >= 1 && size <= kMaxSize; };
  require(in_range(p.batch) && in_range(p.channels) && in_range(p.features) && in_range(p.groups),
          "batch, channels, features and groups must be from 1 to 2^31 - 1");
  require(p.channels % p.groups == 0 && p.features % p.groups == 0,
          "groups must divide channels and features");
  require(p.workspace >= 0, "workspace must not be negative");
  require(p.alignment >= p.item_size() && 16 % p.alignment == 0, "alignment must divide 16");
  // The name is pasted into kernel source, where an unknown one fails to compile.
  require(!p.activation.empty() && std::all_of(p.activation.begin(), p.activation.end(),
                                               [](unsigned char c) { return std::islower(c); }),
          "the activation must be a lower-case name");
  require(p.op != Op::kWgrad || !p.has_epilogue(), "wgrad takes no bias or activation");
  require(!p.keep_preactivation || p.has_activation(), "keep_preactivation needs an activation");
  require(!p.transposed || (p.op == Op::kBackward && !p.recompute),
          "transposed is for backward, without recompute");
  require(p.copies == 1 || (p.op == Op::kWgrad && p.taps_major && p.groups == 1 && p.copies > 1 &&
                            p.batch % p.copies == 0 && p.channels * p.item_size() % 16 == 0 &&
                            p.features * p.item_size() % 16 == 0 && p.alignment == 16),
          "copies must divide the batch of an aligned, ungrouped, taps-major wgrad");
  if (p.op == Op::kBiasGrad) {
    require(p.rank == 1 && p.axes[2].y >= 1, "bias_grad takes one positive row count");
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

}  // namespace

const char* name(Op op) { return kOpNames[static_cast<int>(op)]; }
const char* name(Dtype dtype) { return kDtypeNames[static_cast<int>(dtype)]; }

int64_t Axis::pad_high() const {
  int64_t least = (y - 1) * stride + reach() - x - pad_low;
  return std::clamp(pad_low, least, least + stride - 1);
}

int64_t Operand::elements() const {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

Problem Problem::parse(std::string_view text) {
  try {
    Problem problem = from_json(nlohmann::json::parse(text));
    validate(problem);
    return problem;
  } catch (const std::exception& error) {
    throw std::invalid_argument("bad problem " + std::string(text) + ": " + error.what());
  }
}

std::string Problem::json() const {
  nlohmann::json json = {
      {"version", kVersion}, {"op", name(op)}, {"dtype", name(dtype)}, {"activation", activation}};
  if (!engine.empty()) json["engine"] = engine;
  for (auto [key, field] : kNumbers) json[key] = this->*field;
  for (auto [key, field] : kFlags) {
    if (this->*field) json[key] = true;
  }
  for (auto [key, field] : kAxisFields) {
    for (int i = 3 - rank; i < 3; ++i) json[key].push_back(axes[i].*field);
  }
  return json.dump();
}

int64_t Problem::item_size() const {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

int64_t Problem::taps() const { return axes[0].window * axes[1].window * axes[2].window; }

Problem Problem::linear(Op part) const {
  Problem bare = *this;
  bare.op = part;
  bare.activation = "identity";
  bare.bias = bare.bias_grad = bare.keep_preactivation = bare.recompute = bare.transposed = false;
  return bare;
}

Operand Problem::operand(Role role) const {
  auto spatial = [&](std::vector<int64_t> shape, int64_t Axis::* size, std::vector<int64_t> tail) {
    for (int i = 3 - rank; i < 3; ++i) shape.push_back(axes[i].*size);
    shape.insert(shape.end(), tail.begin(), tail.end());
    return Operand{role, shape};
  };
  auto data = [&](bool like_x) {
    return spatial({batch}, like_x ? &Axis::x : &Axis::y, {like_x ? channels : features});
  };
  switch (role) {
    case kX:
    case kDx:
      return data(!transposed);
    case kW:
    case kDw:
      if (copies > 1) return spatial({copies}, &Axis::window, {channels, features});
      return taps_major ? spatial({}, &Axis::window, {channels / groups, features})
                        : spatial({features}, &Axis::window, {channels / groups});
    case kBias:
      return {role, {op == Op::kDgrad ? channels : features}};
    case kDbias:
      // For bias_grad the batch counts separate sums.
      if (op == Op::kBiasGrad) return {role, {batch, features}};
      return {role, {transposed ? channels : features}};
    case kZ:
      return data(op == Op::kDgrad);
    default:
      return data(transposed);
  }
}

std::vector<Operand> Problem::inputs() const {
  std::vector<Operand> list;
  auto add = [&](Role role, bool present = true) {
    if (present) list.push_back(operand(role));
  };
  if (op == Op::kBiasGrad || op == Op::kBackward) {
    add(kY);
    add(kSaved, has_activation() && !recompute);
    add(kX, op == Op::kBackward);
    add(kW, op == Op::kBackward);
  } else {
    add(op == Op::kDgrad ? kY : kX);
    add(op == Op::kWgrad ? kY : kW);
  }
  add(kBias, bias);
  return list;
}

std::vector<Operand> Problem::outputs() const {
  std::vector<Operand> list;
  if (op == Op::kBackward) {
    list = {operand(kDx), operand(kDw)};
  } else if (op != Op::kBiasGrad) {
    list = {operand(result())};
  }
  if (op == Op::kBiasGrad ? has_activation() : keep_preactivation) list.push_back(operand(kZ));
  if (bias_grad) list.push_back(operand(kDbias));
  return list;
}

}  // namespace jcc
