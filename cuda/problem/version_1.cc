// Version 1 had flags where version 2 has steps, buffers and a route. Stored programs hold it, so
// what this file does with them must never change.
#include "problem/format.h"

namespace jcc {
namespace {

using nlohmann::json;

constexpr double kLargePixels = 1 << 15;

bool is_large(const json& old) {
  for (const char* key : {"x_size", "y_size"}) {
    double pixels = old.value("batch", 1.0);
    for (double size : old.value(key, std::vector<double>{})) pixels *= size;
    if (pixels >= kLargePixels) return true;
  }
  return false;
}

json families(const json& old) {
  if (!old.value("kernels", false)) return {"separate", "cudnn", "cudnn_fused"};
  if (old.value("taps_major", false))
    return {"stencil", "hopper", "separate", "stacked", "cudnn", "cudnn_fused", "direct"};
  if (is_large(old) || old.at("op") == "backward")
    return {"separate", "cudnn", "cudnn_fused", "hopper", "direct"};
  return {"separate", "cudnn", "cudnn_fused", "direct"};
}

}  // namespace

json from_version_1(const json& old) {
  json now = {{"version", 2}, {"families", families(old)}};
  for (const char* key :
       {"op",      "dtype",      "batch",         "channels",        "features",  "groups",
        "copies",  "x_size",     "y_size",        "window",          "strides",   "dilation",
        "pad_low", "transposed", "taps_major",    "isolated_groups", "workspace", "alignment",
        "tf32",    "autotune",   "deterministic", "engine"}) {
    if (old.contains(key)) now[key] = old.at(key);
  }
  std::string op = old.at("op"), activation = old.value("activation", "identity");
  bool bias = old.value("bias", false), sums = old.value("bias_grad", false);
  bool activates = activation != "identity", recompute = old.value("recompute", false);

  // The batch of a bias_grad counted separate sums.
  if (bias || sums)
    now["epilogue"].push_back(
        {{"kind", "add"}, {"extent", op == "bias_grad" ? "sample" : "channel"}});
  if (activates) now["epilogue"].push_back({{"kind", activation}});
  int preactivation = bias || sums;

  auto add = [&](const char* list, const char* role, bool present = true) {
    if (present) now[list].push_back(json::array({role, old.at("dtype")}));
  };
  if (op == "bias_grad" || op == "backward") {
    bool from_input = activation == "silu" || activation == "gelu";
    if (activates) now["saved_at"] = recompute ? 0 : preactivation + !from_input;
    add("inputs", "y");
    add("inputs", "saved", activates && !recompute);
    add("inputs", "x", op == "backward");
    add("inputs", "w", op == "backward");
    add("outputs", "dx", op == "backward");
    add("outputs", "dw", op == "backward");
    add("outputs", "dz", op == "bias_grad" && activates);
    add("outputs", "gradient0", sums);
  } else {
    bool keeps = old.value("keep_preactivation", false);
    if (keeps) now["saved_at"] = preactivation;
    add("inputs", op == "dgrad" ? "y" : "x");
    add("inputs", op == "wgrad" ? "y" : "w");
    add("outputs", op == "fprop" ? "y" : op == "dgrad" ? "x" : "w");
    add("outputs", "saved", keeps);
  }
  add("inputs", "operand0", bias);
  return now;
}

}  // namespace jcc
