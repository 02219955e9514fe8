// One functor for each row of _model/kinds.py. p is the step's operand or its constant. Tests are
// so written that a NaN passes through.
#pragma once

#include "step_math.cuh"

// `gradient` takes dy and the step's input, or its output.
struct ReadsInput {
  static constexpr bool READS_OUTPUT = false;
  static Real operand_gradient(Real, Real, Real) { return 0; }
};
struct ReadsOutput : ReadsInput {
  static constexpr bool READS_OUTPUT = true;
};

struct add_step : ReadsInput {
  static Real apply(Real z, Real p) { return z + p; }
  static Real gradient(Real dy, Real, Real) { return dy; }
  static Real operand_gradient(Real dy, Real, Real) { return dy; }
};

struct scale_step : ReadsInput {
  static Real apply(Real z, Real p) { return z * p; }
  static Real gradient(Real dy, Real, Real p) { return dy * p; }
  static Real operand_gradient(Real dy, Real z, Real) { return dy * z; }
};

struct square_step : ReadsInput {
  static Real apply(Real z, Real) { return z * z; }
  static Real gradient(Real dy, Real z, Real) { return dy * (2 * z); }
};

struct sigmoid_step : ReadsOutput {
  static Real apply(Real z, Real) { return logistic(z); }
  static Real gradient(Real dy, Real y, Real) { return dy * (y * (1 - y)); }
};

struct relu_step : ReadsOutput {
  static Real apply(Real z, Real) { return z <= 0 ? 0 : z; }
  static Real gradient(Real dy, Real y, Real) { return y > 0 ? dy : 0; }
};

struct tanh_step : ReadsOutput {
  static Real apply(Real z, Real) { return tanh(z); }
  static Real gradient(Real dy, Real y, Real) { return dy * ((1 - y) * (1 + y)); }
};

struct silu_step : ReadsInput {
  static Real apply(Real z, Real) { return z * logistic(z); }
  static Real gradient(Real dy, Real z, Real) {
    Real s = logistic(z);
    return dy * (s + z * (s * (1 - s)));
  }
};

// The tanh form, through (1 + tanh u) / 2 = logistic(2u).
struct gelu_step : ReadsInput {
  static constexpr Real LINEAR = 1.5957691216057308, CUBIC = LINEAR * 0.044715;
  static Real apply(Real z, Real) { return z * logistic(z * (LINEAR + CUBIC * z * z)); }
  static Real gradient(Real dy, Real z, Real) {
    Real s = logistic(z * (LINEAR + CUBIC * z * z));
    return dy * (s + z * (s * (1 - s)) * (LINEAR + 3 * CUBIC * z * z));
  }
};

struct gelu_exact_step : ReadsInput {
  static constexpr Real PEAK_DENSITY = 0.3989422804014327;
  static Real apply(Real z, Real) { return z * normal_cdf(z); }
  static Real gradient(Real dy, Real z, Real) {
    return dy * (normal_cdf(z) + z * exponential(-z * z / 2) * PEAK_DENSITY);
  }
};

struct leaky_relu_step : ReadsInput {
  static Real apply(Real z, Real slope) { return z >= 0 ? z : slope * z; }
  static Real gradient(Real dy, Real z, Real slope) { return z >= 0 ? dy : slope * dy; }
};

struct elu_step : ReadsOutput {
  static Real apply(Real z, Real alpha) { return z > 0 ? z : alpha * exp_minus_one(z); }
  static Real gradient(Real dy, Real y, Real alpha) { return y > 0 ? dy : dy * (y + alpha); }
};

struct relu6_step : ReadsOutput {
  static Real apply(Real z, Real) { return z <= 0 ? 0 : z >= 6 ? 6 : z; }
  static Real gradient(Real dy, Real y, Real) { return y > 0 && y < 6 ? dy : 0; }
};

struct hard_sigmoid_step : ReadsOutput {
  static constexpr Real SLOPE = 1.0 / 6;
  static Real apply(Real z, Real) { return relu6_step::apply(z + 3, 0) * SLOPE; }
  static Real gradient(Real dy, Real y, Real) { return y > 0 && y < 1 ? dy * SLOPE : 0; }
};

struct hard_swish_step : ReadsInput {
  static Real apply(Real z, Real) { return z * hard_sigmoid_step::apply(z, 0); }
  static Real gradient(Real dy, Real z, Real) {
    return dy * (z <= -3 ? 0 : z >= 3 ? 1 : z * Real(1.0 / 3) + Real(0.5));
  }
};

struct softplus_step : ReadsOutput {
  static Real apply(Real z, Real) { return (z > 0 ? z : 0) + log_one_plus(exponential(-fabs(z))); }
  static Real gradient(Real dy, Real y, Real) { return dy * -exp_minus_one(-y); }
};

// With e = exp(z) and n = e (e + 2), tanh(softplus(z)) is n / (n + 2).
struct mish_step : ReadsInput {
  static constexpr Real SATURATED = 20;  // Beyond this the quotient is 1, and n would overflow.
  static Real apply(Real z, Real) {
    Real e = exponential(z), n = e * (e + 2);
    return z > SATURATED ? z : z * n * reciprocal(n + 2);
  }
  static Real gradient(Real dy, Real z, Real) {
    Real e = exponential(z), n = e * (e + 2), r = reciprocal(n + 2);
    return z > SATURATED ? dy : dy * (n + 4 * z * (e * (e + 1) * r)) * r;
  }
};

struct snake_step : ReadsInput {
  static Real inverse(Real alpha) { return reciprocal(alpha + Real(1e-9)); }
  static Real apply(Real z, Real alpha) {
    Real s = sine(alpha * z);
    return z + s * s * inverse(alpha);
  }
  static Real gradient(Real dy, Real z, Real alpha) {
    return dy * (1 + sine(2 * alpha * z) * (alpha * inverse(alpha)));
  }
  static Real operand_gradient(Real dy, Real z, Real alpha) {
    Real s = sine(alpha * z);
    return dy * (z * sine(2 * alpha * z) - s * s * inverse(alpha)) * inverse(alpha);
  }
};

struct prelu_step : leaky_relu_step {
  static Real operand_gradient(Real dy, Real z, Real) { return z >= 0 ? 0 : dy * z; }
};

struct leaky_maximum_step : ReadsInput {
  static Real apply(Real z, Real slope) { return (z > 0) == (slope < 1) ? z : slope * z; }
  static Real gradient(Real dy, Real z, Real slope) {
    Real above = slope < 1 ? 1 : slope, below = slope < 1 ? slope : 1;
    return z > 0 ? above * dy : z < 0 ? below * dy : z == 0 ? (1 + slope) / 2 * dy : 0;
  }
};

struct maximum_step : ReadsInput {
  static Real apply(Real z, Real) { return relu_step::apply(z, 0); }
  static Real gradient(Real dy, Real z, Real) { return z > 0 ? dy : z == 0 ? dy / 2 : 0; }
};

struct strict_leaky_relu_step : leaky_relu_step {
  static Real gradient(Real dy, Real z, Real slope) { return z > 0 ? dy : slope * dy; }
};
