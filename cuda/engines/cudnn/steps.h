// The steps that cuDNN's graphs can hold. Any other runs in our pass, after a bare plan.
#pragma once

#include <cudnn_frontend.h>

#include <map>

namespace jcc {

using Tensor = std::shared_ptr<cudnn_frontend::graph::Tensor_attributes>;
using Mode = cudnn_frontend::PointwiseMode_t;
using Pointwise = cudnn_frontend::graph::Pointwise_attributes;

struct StepGraph {
  cudnn_frontend::graph::Graph& graph;
  size_t rank;

  template <typename... Tensors>
  Tensor apply(Mode mode, Tensors... operands) {
    return graph.pointwise(operands..., Pointwise().set_mode(mode));
  }

  Tensor scalar(float value) {
    cudnn_frontend::graph::Tensor_attributes attributes(value);
    std::vector<int64_t> ones(rank, 1);
    return graph.tensor(attributes.set_dim(ones).set_stride(ones));
  }

  // cuDNN's own sigmoid divides, which can cost more than the convolution. This spelling is nearly
  // free and, unlike one through tanh, keeps its relative accuracy in the lower tail.
  Tensor sigmoid(Tensor z) {
    Tensor denominator = apply(Mode::ADD, apply(Mode::EXP, apply(Mode::NEG, z)), scalar(1));
    Tensor root = apply(Mode::RSQRT, denominator);
    return apply(Mode::MUL, root, root);
  }

  Tensor clipped(Tensor z, float high) {
    return graph.pointwise(z, Pointwise().set_mode(Mode::RELU_FWD).set_relu_upper_clip(high));
  }

  Tensor hard_sigmoid(Tensor z) {
    return apply(Mode::MUL, clipped(apply(Mode::ADD, z, scalar(3)), 6), scalar(1.0f / 6));
  }
};

// Takes the value, the operand and the constant.
using StepBuilder = Tensor (*)(StepGraph&, Tensor, Tensor, float);

template <Mode kMode>
Tensor unary(StepGraph& g, Tensor z, Tensor, float) {
  return g.apply(kMode, z);
}

template <Mode kMode>
Tensor binary(StepGraph& g, Tensor z, Tensor operand, float) {
  return g.apply(kMode, z, operand);
}

inline Tensor leaky(StepGraph& g, Tensor z, Tensor, float slope) {
  return g.graph.pointwise(z,
                           Pointwise().set_mode(Mode::RELU_FWD).set_relu_lower_clip_slope(slope));
}

inline const std::map<std::string, StepBuilder>& step_builders() {
  static const auto& builders = *new std::map<std::string, StepBuilder>{
      {"add", binary<Mode::ADD>},
      {"scale", binary<Mode::MUL>},
      {"relu", unary<Mode::RELU_FWD>},
      {"tanh", unary<Mode::TANH_FWD>},
      {"gelu", unary<Mode::GELU_APPROX_TANH_FWD>},
      {"gelu_exact", unary<Mode::GELU_FWD>},
      {"sigmoid", [](StepGraph& g, Tensor z, Tensor, float) { return g.sigmoid(z); }},
      {"silu",
       [](StepGraph& g, Tensor z, Tensor, float) { return g.apply(Mode::MUL, z, g.sigmoid(z)); }},
      {"relu6", [](StepGraph& g, Tensor z, Tensor, float) { return g.clipped(z, 6); }},
      {"hard_sigmoid", [](StepGraph& g, Tensor z, Tensor, float) { return g.hard_sigmoid(z); }},
      {"hard_swish", [](StepGraph& g, Tensor z, Tensor,
                        float) { return g.apply(Mode::MUL, z, g.hard_sigmoid(z)); }},
      {"maximum", unary<Mode::RELU_FWD>},
      {"leaky_relu", leaky},
      {"leaky_maximum", leaky},
      {"strict_leaky_relu", leaky},
      {"elu",
       [](StepGraph& g, Tensor z, Tensor, float alpha) {
         return g.graph.pointwise(z, Pointwise().set_mode(Mode::ELU_FWD).set_elu_alpha(alpha));
       }},
  };
  return builders;
}

}  // namespace jcc
