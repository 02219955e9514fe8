// CUDA's arithmetic and conversions on the CPU. <cmath> would take longer to parse than a kernel.
#pragma once

#define UNARY(name)                        \
  extern "C" double name(double) noexcept; \
  inline float name(float x) { return __builtin_##name##f(x); }
UNARY(exp)
UNARY(expm1)
UNARY(log)
UNARY(log1p)
UNARY(tanh)
UNARY(erf)
UNARY(erfc)
UNARY(sin)
UNARY(cos)
UNARY(sqrt)
UNARY(fabs)
UNARY(rint)
#undef UNARY

extern "C" double fma(double, double, double) noexcept;
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

namespace {

// As in CUDA, a NaN loses to a number.
constexpr auto min(auto a, auto b) { return b < a || a != a ? b : a; }
constexpr auto max(auto a, auto b) { return b > a || a != a ? b : a; }

float fast_exp(float value) { return exp(value); }
float fast_log(float value) { return log(value); }
float fast_sin(float value) { return sin(value); }
float fast_reciprocal(float value) { return 1 / value; }

float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
int __double2hiint(double value) { return __builtin_bit_cast(unsigned long long, value) >> 32; }
int __double2loint(double value) { return __builtin_bit_cast(unsigned long long, value); }
double __hiloint2double(unsigned high, unsigned low) {
  return __builtin_bit_cast(double, static_cast<unsigned long long>(high) << 32 | low);
}

unsigned shift_to_nearest_even(unsigned bits, int dropped) {
  return (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

constexpr unsigned NAN_IN_16_BITS = 0x7fff, FLOAT16_REBIAS = (127 - 15) << 23;

unsigned bfloat16_bits(float value) {
  return value != value ? NAN_IN_16_BITS : shift_to_nearest_even(__float_as_uint(value), 16);
}

unsigned float16_bits(float value) {
  if (value != value) return NAN_IN_16_BITS;
  unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
  float size = fabs(value);
  if (size < 0x1p-14f) return sign | unsigned(rint(size * 0x1p24f));
  return sign | min(shift_to_nearest_even(__float_as_uint(size) - FLOAT16_REBIAS, 13), 0x7c00u);
}

float float_from_half(unsigned short bits) {
  unsigned rest = bits & 0x7fff;
  float size = rest < 0x400    ? rest * 0x1p-24f
               : rest < 0x7c00 ? __uint_as_float((rest << 13) + FLOAT16_REBIAS)
                               : __uint_as_float(rest << 13 | 0x7f800000);
  return bits & 0x8000 ? -size : size;
}

unsigned pack_bfloat16(float low, float high) {
  return bfloat16_bits(low) | bfloat16_bits(high) << 16;
}

unsigned pack_float16(float low, float high) {
  return float16_bits(low) | float16_bits(high) << 16;
}

}  // namespace
