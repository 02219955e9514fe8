// The functions that steps are made of. Where a 16-bit result or a TF32 product hides the
// difference, they use the hardware's approximations, which are good to about 2^-21, and keep their
// relative accuracy near 0.
#pragma once

#include "elements.cuh"

using Result = RESULT;  // The type of the values that the steps make, or take the gradient of.
constexpr bool ROUGH = sizeof(Result) == 2 || IN_TF32;
constexpr Real SMALL = 1.0 / 64;  // Below this, two terms of a series are enough.

Real reciprocal(Real z) {
  if constexpr (sizeof(Real) == 4) return fast_reciprocal(z);  // Good to one unit.
  return 1 / z;
}

Real exponential(Real z) {
  if constexpr (ROUGH) return fast_exp(z);
  return exp(z);
}

Real logistic(Real z) { return reciprocal(1 + exponential(-z)); }

Real exp_minus_one(Real z) {
  if constexpr (ROUGH) return fabs(z) < SMALL ? z + z * z / 2 : fast_exp(z) - 1;
  return expm1(z);
}

Real log_one_plus(Real z) {
  if constexpr (ROUGH) return fabs(z) < SMALL ? z - z * z / 2 : fast_log(1 + z);
  return log1p(z);
}

Real sine(Real z) {
  if constexpr (ROUGH) return fabs(z) < SMALL ? z - z * z * z * Real(1.0 / 6) : fast_sin(z);
  return sin(z);
}

// The rough form is formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7.
Real normal_cdf(Real z) {
  constexpr Real ROOT_HALF = 0.7071067811865476;
  if constexpr (ROUGH) {
    Real t = fast_reciprocal(1 + 0.3275911f * ROOT_HALF * fabs(z));
    Real series = -0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f));
    Real tail = t * (0.254829592f + t * series) * fast_exp(-z * z / 2) / 2;
    return z < 0 ? tail : 1 - tail;
  }
  return erfc(-z * ROOT_HALF) / 2;
}
