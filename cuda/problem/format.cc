// A problem to and from JSON.
#include "problem/format.h"

#include <algorithm>

#include "problem/validation.h"

namespace jcc {
namespace {

using nlohmann::json;

constexpr int kVersion = 2;
constexpr std::array kOpNames = {"fprop",    "dgrad", "wgrad",        "bias_grad",
                                 "backward", "norm",  "norm_backward"};
constexpr std::array kDtypeNames = {"bfloat16", "float16", "float32", "float64"};
constexpr std::array kExtentNames = {"", "channel", "sample", "full"};
constexpr std::array kRoleNames = {"x",  "w",       "y",       "saved", "dx",       "dw",
                                   "dz", "carried", "moments", "gated", "workspace"};

template <typename Owner, typename Value>
using Fields = std::initializer_list<std::pair<const char*, Value Owner::*>>;

const Fields<Problem, int64_t> kNumbers = {
    {"batch", &Problem::batch},         {"channels", &Problem::channels},
    {"features", &Problem::features},   {"groups", &Problem::groups},
    {"alignment", &Problem::alignment}, {"workspace", &Problem::workspace},
    {"copies", &Problem::copies}};
const Fields<Problem, bool> kFlags = {{"transposed", &Problem::transposed},
                                      {"by_line", &Problem::by_line},
                                      {"centres", &Problem::centres},
                                      {"clamps", &Problem::clamps},
                                      {"taps_major", &Problem::taps_major},
                                      {"isolated_groups", &Problem::isolated_groups},
                                      {"tf32", &Problem::tf32},
                                      {"autotune", &Problem::autotune},
                                      {"deterministic", &Problem::deterministic}};
const Fields<Problem, std::vector<Step>> kStepLists = {{"prologue", &Problem::prologue},
                                                       {"epilogue", &Problem::epilogue},
                                                       {"gate", &Problem::gate},
                                                       {"made_by", &Problem::made_by}};
const Fields<Problem, std::vector<Port>> kPortLists = {{"inputs", &Problem::input_ports},
                                                       {"outputs", &Problem::output_ports}};
const Fields<Axis, int64_t> kAxisFields = {
    {"x_size", &Axis::x},       {"y_size", &Axis::y},          {"window", &Axis::window},
    {"strides", &Axis::stride}, {"dilation", &Axis::dilation}, {"pad_low", &Axis::pad_low}};

// Takes fields out of an object, so that those left over are known to be unknown.
class Reader {
 public:
  explicit Reader(json object) : rest_(std::move(object)) {}

  template <typename Value>
  Value take(const char* key, const Value& absent) {
    Value value = rest_.value(key, absent);
    rest_.erase(key);
    return value;
  }
  std::string text(const char* key, const char* absent = "") {
    return take<std::string>(key, absent);
  }
  void finish() const {
    if (!rest_.empty()) require(false, "unknown field '" + rest_.begin().key() + "'");
  }

 private:
  json rest_;
};

template <typename Enum, typename Names>
Enum by_name(const Names& names, const std::string& value) {
  auto found = std::find(names.begin(), names.end(), value);
  require(found != names.end(), "unknown name '" + value + "'");
  return static_cast<Enum>(found - names.begin());
}

Role role_named(const std::string& value) {
  std::vector<std::string> names;
  for (int role = 0; role < kRoleCount; ++role) names.push_back(name(Role(role)));
  return by_name<Role>(names, value);
}

Step read_step(Reader fields) {
  Step step{fields.text("kind"), fields.take("constant", 0.0),
            by_name<Extent>(kExtentNames, fields.text("extent")), fields.take("pulls_back", false),
            fields.take("at_output", false)};
  fields.finish();
  return step;
}

json written(const Step& step) {
  json fields = {{"kind", step.kind}};
  if (step.constant != 0) fields["constant"] = step.constant;
  if (step.extent != Extent::kNone) fields["extent"] = kExtentNames[int(step.extent)];
  if (step.pulls_back) fields["pulls_back"] = true;
  if (step.at_output) fields["at_output"] = true;
  return fields;
}

Problem read(const json& object) {
  Reader fields(object);
  json version = fields.take("version", json());
  require(version == kVersion, "it has format version " + version.dump() +
                                   " and this build reads up to " + std::to_string(kVersion) +
                                   "; reinstall or upgrade jax_cudnn_conv");
  Problem p;
  p.op = by_name<Op>(kOpNames, fields.text("op"));
  p.dtype = by_name<Dtype>(kDtypeNames, fields.text("dtype"));
  p.prologue_of = role_named(fields.text("prologue_of", "x"));
  p.moments = by_name<Extent>(kExtentNames, fields.text("moments"));
  p.saved_at = fields.take("saved_at", p.saved_at);
  p.epsilon = fields.take("epsilon", p.epsilon);
  p.families = fields.take("families", p.families);
  p.engine = fields.text("engine");
  for (auto [key, field] : kNumbers) p.*field = fields.take(key, p.*field);
  for (auto [key, field] : kFlags) p.*field = fields.take(key, p.*field);
  for (auto [key, field] : kStepLists) {
    for (const json& step : fields.take(key, json::array()))
      (p.*field).push_back(read_step(Reader(step)));
  }
  for (auto [key, field] : kPortLists) {
    for (const json& port : fields.take(key, json::array()))
      (p.*field).push_back({role_named(port.at(0)), by_name<Dtype>(kDtypeNames, port.at(1))});
  }
  p.rank = static_cast<int>(object.at("y_size").size());
  require(p.rank >= 1 && p.rank <= 3, "there must be 1 to 3 spatial axes");
  for (auto [key, field] : kAxisFields) {
    auto values = fields.take(key, std::vector<int64_t>(p.rank, Axis{}.*field));
    require(values.size() == size_t(p.rank), std::string(key) + " has the wrong length");
    for (int i = 0; i < p.rank; ++i) p.axes[3 - p.rank + i].*field = values[i];
  }
  fields.finish();
  return p;
}

}  // namespace

const char* name(Op op) { return kOpNames[static_cast<int>(op)]; }
const char* name(Dtype dtype) { return kDtypeNames[static_cast<int>(dtype)]; }

std::string name(Role role) {
  if (role >= kGradient) return "gradient" + std::to_string(role - kGradient);
  return role >= kOperand ? "operand" + std::to_string(role - kOperand) : kRoleNames[role];
}

Problem Problem::parse(std::string_view text) {
  try {
    nlohmann::json object = nlohmann::json::parse(text);
    Problem problem = read(object.at("version") == 1 ? from_version_1(object) : object);
    validate(problem);
    return problem;
  } catch (const std::exception& error) {
    throw std::invalid_argument("bad problem " + std::string(text) + ": " + error.what());
  }
}

std::string Problem::json() const {
  nlohmann::json object = {
      {"version", kVersion}, {"op", name(op)}, {"dtype", name(dtype)}, {"families", families}};
  if (!engine.empty()) object["engine"] = engine;
  if (!prologue.empty()) object["prologue_of"] = name(prologue_of);
  if (moments != Extent::kNone) object["moments"] = kExtentNames[int(moments)];
  if (epsilon != 0) object["epsilon"] = epsilon;
  if (saved_at >= 0) object["saved_at"] = saved_at;
  for (auto [key, field] : kNumbers) object[key] = this->*field;
  for (auto [key, field] : kFlags) {
    if (this->*field) object[key] = true;
  }
  for (auto [key, field] : kStepLists) {
    object[key] = nlohmann::json::array();
    for (const Step& step : this->*field) object[key].push_back(written(step));
  }
  for (auto [key, field] : kPortLists) {
    for (auto [role, type] : this->*field)
      object[key].push_back(nlohmann::json::array({name(role), name(type)}));
  }
  for (auto [key, field] : kAxisFields) {
    for (int i = 3 - rank; i < 3; ++i) object[key].push_back(axes[i].*field);
  }
  return object.dump();
}

}  // namespace jcc
