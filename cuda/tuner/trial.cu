// Fills the tuner's private buffers, reads samples of them back and delays its timed runs.
#include "sampling.cuh"

// Uniform in (-scale, scale), with NaN at the multiples of `nan_period` unless that is 0.
extern "C" __global__ void fill(Element* to, int64 count, int seed, float scale, int64 nan_period) {
  int64 at = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= count) return;
  unsigned long long bits = (at + 1) * 0x9e3779b97f4a7c15ull + seed;
  bits = (bits ^ bits >> 31) * 0xd6e8feb86659fd93ull;
  bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93ull;
  Real value = scale * (int(bits >> 32) / Real(2147483648.0));
  store_one(to + at, nan_period && at % nan_period == 0 ? __uint_as_float(0x7fffffff) : value);
}

extern "C" __global__ void gather(const Element* from, double* to, int64 count, int64 samples) {
  int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < samples) to[i] = load_one(from + sample_position(i, samples, count));
}

__device__ int64 clock_nanoseconds() {
  int64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Unsigned, so that it also ends if the clock is set back.
extern "C" __global__ void idle(unsigned long long nanoseconds) {
  int64 start = clock_nanoseconds();
  while ((unsigned long long)(clock_nanoseconds() - start) < nanoseconds) __nanosleep(200);
}
