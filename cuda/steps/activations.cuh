// One functor for each row of _activations.py. `gradient` takes dy and the value that the forward
// pass saved: the output, or the pre-activation for silu and gelu.
#pragma once

#include "elements.cuh"

// fast_exp is good to about 2^-21, which only the 16-bit types hide; fast_reciprocal to one unit.
Real logistic(Real z) {
  if constexpr (sizeof(Element) == 2) return fast_reciprocal(1 + fast_exp(-z));
  if constexpr (sizeof(Element) == 4) return fast_reciprocal(1 + exp(-z));
  return 1 / (1 + exp(-z));
}

struct identity_activation {
  static constexpr bool SAVES = false;
  static Real apply(Real z) { return z; }
  static Real gradient(Real dy, Real) { return dy; }
};

struct sigmoid_activation {
  static constexpr bool SAVES = true;
  static Real apply(Real z) { return logistic(z); }
  static Real gradient(Real dy, Real y) { return dy * (y * (1 - y)); }
};

struct relu_activation {
  static constexpr bool SAVES = true;
  static Real apply(Real z) { return z <= 0 ? 0 : z; }  // NaN fails the test and passes through.
  static Real gradient(Real dy, Real y) { return y > 0 ? dy : 0; }
};

struct tanh_activation {
  static constexpr bool SAVES = true;
  static Real apply(Real z) { return tanh(z); }
  static Real gradient(Real dy, Real y) { return dy * ((1 - y) * (1 + y)); }
};

struct silu_activation {
  static constexpr bool SAVES = true;
  static Real apply(Real z) { return z * logistic(z); }
  static Real gradient(Real dy, Real z) {
    Real s = logistic(z);
    return dy * (s + z * (s * (1 - s)));
  }
};

// The tanh form, through (1 + tanh u) / 2 = logistic(2u).
struct gelu_activation {
  static constexpr bool SAVES = true;
  static constexpr Real LINEAR = 1.5957691216057308, CUBIC = LINEAR * 0.044715;
  static Real apply(Real z) { return z * logistic(z * (LINEAR + CUBIC * z * z)); }
  static Real gradient(Real dy, Real z) {
    Real s = logistic(z * (LINEAR + CUBIC * z * z));
    return dy * (s + z * (s * (1 - s)) * (LINEAR + 3 * CUBIC * z * z));
  }
};

using Activation = ACTIVATION;
