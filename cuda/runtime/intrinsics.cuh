// Everything that is written in PTX. No CUDA header is included anywhere: users may have none, and
// parsing them would take longer than compiling the kernels.
#pragma once

#include "rounding.cuh"

float float_from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

unsigned pack_float16(float low, float high) {
  unsigned word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(word)
      : "f"(low), "f"(high));
#endif
  return word;
}

unsigned pack_bfloat16(float low, float high) {
  unsigned word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#else
  word = nearest_bfloat16(__float_as_uint(low)) | nearest_bfloat16(__float_as_uint(high)) << 16;
#endif
  return word;
}

float fast_exp(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.4426950409f));
  return value;
}

float fast_log(float value) {
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value * 0.6931471806f;
}

float fast_sin(float value) {
  asm("sin.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

// Hides where a pointer came from. The compiler would otherwise fold each constant offset from it
// into that sum, and then keep every one of them in registers.
template <typename T>
T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// For Kernel::start_early. The next kernel may start once every block has allowed it, and must
// wait before it touches what this one writes. Allow only our own, since XLA starts its early too.
void allow_next_kernel() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

void wait_for_previous_kernel() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

void prefetch_to_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Reads memory that the kernel does not write, or gives zeros. As a predicated instruction rather
// than a branch, it can be scheduled far ahead of its use.
template <int BYTES>
void load_or_zero(const void* from, bool wanted, unsigned* words) {
#pragma unroll
  for (int i = 0; i < (BYTES + 3) / 4; ++i) words[i] = 0;
  if constexpr (BYTES == 2) {
    asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u16 %0, [%1];}"
        : "+r"(words[0])
        : "l"(from), "r"(int(wanted)));
  } else if constexpr (BYTES == 4) {
    asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b32 %0, [%1];}"
        : "+r"(words[0])
        : "l"(from), "r"(int(wanted)));
  } else if constexpr (BYTES == 8) {
    asm("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.nc.v2.b32 {%0, %1}, [%2];}"
        : "+r"(words[0]), "+r"(words[1])
        : "l"(from), "r"(int(wanted)));
  } else {
    asm("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "l"(from), "r"(int(wanted)));
  }
}
