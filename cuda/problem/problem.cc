#include "problem/problem.h"

#include <algorithm>

namespace jcc {
namespace {

const Port* find_port(const Problem& p, Role role) {
  for (const auto* ports : {&p.input_ports, &p.output_ports}) {
    for (const Port& port : *ports) {
      if (port.role == role) return &port;
    }
  }
  return nullptr;
}

std::vector<Operand> with_shapes(const Problem& p, const std::vector<Port>& ports) {
  std::vector<Operand> list;
  for (const Port& port : ports) list.push_back(p.operand(port.role));
  return list;
}

}  // namespace

int64_t Axis::pad_high() const {
  int64_t least = (y - 1) * stride + reach() - x - pad_low;
  return std::clamp(pad_low, least, least + stride - 1);
}

int64_t Operand::elements() const {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

int64_t Operand::bytes() const { return elements() * size_of(dtype); }

int64_t Problem::item_size() const { return size_of(dtype); }

int64_t Problem::taps() const { return axes[0].window * axes[1].window * axes[2].window; }

bool Problem::small() const {
  constexpr double kBytes = 4 << 20, kProducts = 1 << 28;
  return bytes(kX) + bytes(kW) + bytes(kY) < kBytes &&
         double(operand(kY).elements()) * taps() * (channels / groups) < kProducts;
}

bool Problem::offers(std::string_view family) const {
  return std::count(families.begin(), families.end(), family) > 0;
}

bool Problem::favours(std::string_view family) const {
  return std::count(families.begin(), std::find(families.begin(), families.end(), "cudnn"), family);
}

bool Problem::has(Role role) const { return find_port(*this, role); }

Dtype Problem::type(Role role) const {
  const Port* port = find_port(*this, role);
  return port ? port->dtype : dtype;
}

bool Problem::has_activation() const {
  return !std::all_of(epilogue.begin(), epilogue.end(), [](const Step& s) { return s.adds(); });
}

bool Problem::starts_from_bias() const {
  return has(operand_of(0)) && epilogue[0].adds() && epilogue[0].extent == Extent::kChannel &&
         !(forward() && saved_at == 0);
}

bool Problem::has_input_operands() const {
  auto has_operand = [](const Step& step) { return step.extent != Extent::kNone; };
  return std::any_of(prologue.begin(), prologue.end(), has_operand);
}

int64_t Problem::full_operand_bytes() const {
  int64_t total = 0;
  for (size_t i = 0; i < epilogue.size(); ++i) {
    if (epilogue[i].extent == Extent::kFull && has(operand_of(i)))
      total += size_of(type(operand_of(i)));
  }
  return total;
}

int64_t Problem::sample_pixels() const {
  int64_t Axis::* size = transposed || op == Op::kDgrad ? &Axis::x : &Axis::y;
  return axes[2].*size * (by_line ? 1 : axes[0].*size * axes[1].*size);
}

int64_t Problem::operand_rows() const {
  Operand all = values();
  return all.elements() / all.shape.back() / sample_pixels();
}

Problem Problem::linear(Op part) const {
  Problem bare = *this;
  bare.op = part;
  bare.prologue = bare.epilogue = bare.gate = bare.made_by = {};
  bare.prologue_of = kX, bare.saved_at = -1, bare.transposed = bare.by_line = false;
  bare.moments = Extent::kNone;
  bare.input_ports = {{part == Op::kDgrad ? kY : kX, dtype}, {part == Op::kWgrad ? kY : kW, dtype}};
  Dtype made = part == op ? type(result()) : part == Op::kWgrad ? type(kDw) : dtype;
  bare.output_ports = {{bare.result(), made}};
  return bare;
}

Problem Problem::input_gradient() const {
  Problem part = linear(transposed ? Op::kFprop : Op::kDgrad);
  auto add = [&](const std::string& kind, double constant, bool at_output) {
    part.input_ports.push_back({operand_of(part.epilogue.size()), dtype});
    part.epilogue.push_back({kind, constant, Extent::kFull, kind != "add", at_output});
  };
  for (const Step& step : prologue) add(step.kind, step.constant, false);
  if (has(kCarried)) add("add", 0, false);
  for (const Step& step : made_by) add(step.kind, step.constant, true);
  return part;
}

Operand Problem::operand(Role role) const {
  auto spatial = [&](std::vector<int64_t> shape, int64_t Axis::* size, std::vector<int64_t> tail) {
    for (int i = 3 - rank; i < 3; ++i) shape.push_back(axes[i].*size);
    shape.insert(shape.end(), tail.begin(), tail.end());
    return shape;
  };
  auto data = [&](bool like_x) {
    return spatial({batch}, like_x ? &Axis::x : &Axis::y, {like_x ? channels : features});
  };
  auto shape = [&]() -> std::vector<int64_t> {
    if (role == kX || role == kDx || role == kCarried) return data(!transposed);
    if (role == kY) return data(transposed);
    if (role == kW || role == kDw) {
      if (copies > 1) return spatial({copies}, &Axis::window, {channels, features});
      return taps_major ? spatial({}, &Axis::window, {channels / groups, features})
                        : spatial({features}, &Axis::window, {channels / groups});
    }
    std::vector<int64_t> whole = data(transposed || op == Op::kDgrad);
    if (role == kMoments) {
      if (moments == Extent::kSample) return {2, batch, whole.back()};
      return {2, whole.back()};
    }
    if (role == kGated) whole.back() /= 2;
    if (role >= input_operand(0) && role < kGradient) return {batch, channels};
    Extent extent =
        role < kOperand ? Extent::kFull : epilogue.at((role - kOperand) % kMaxSteps).extent;
    if (extent == Extent::kChannel) return {whole.back()};
    if (extent == Extent::kSample) return {operand_rows(), whole.back()};
    return whole;
  };
  return {{role, type(role)}, shape()};
}

std::vector<Operand> Problem::inputs() const { return with_shapes(*this, input_ports); }
std::vector<Operand> Problem::outputs() const { return with_shapes(*this, output_ports); }

}  // namespace jcc
