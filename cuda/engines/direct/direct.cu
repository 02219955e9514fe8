// fprop, dgrad and wgrad of any shape, from the definition. A block sums one output at a time.
#include "sampling.cuh"
#include "steps.cuh"

enum { FPROP, DGRAD, WGRAD };

struct Shape {
  int op, taps_major, prologue_of_y, batch, channels, features, groups, copies, sample_pixels;
  int x[3], y[3], window[3], stride[3], dilation[3], pad_low[3];
};

// Peels the innermost index off a flat one.
int take(unsigned& flat, int size) {
  int index = flat % size;
  flat /= size;
  return index;
}

void take_position(unsigned& flat, const int* sizes, int* position) {
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) position[axis] = take(flat, sizes[axis]);
}

int64 flatten(int64 outer, const int* sizes, const int* position) {
  return ((outer * sizes[0] + position[0]) * sizes[1] + position[1]) * sizes[2] + position[2];
}

// The product number `term` of the sum for the output at `at`.
double product(const Shape& s, const Element* x, const Element* w, const Element* y,
               const Addresses& operands, unsigned at, unsigned term) {
  int group_channels = s.channels / s.groups, group_features = s.features / s.groups;
  int sample, c, k, in[3], out[3], tap[3];  // c counts within the group.
  if (s.op == FPROP) {
    k = take(at, s.features);
    take_position(at, s.y, out);
    sample = at;
    c = take(term, group_channels);
    take_position(term, s.window, tap);
  } else if (s.op == DGRAD) {
    int channel = take(at, s.channels);
    take_position(at, s.x, in);
    sample = at;
    c = channel % group_channels;
    k = channel / group_channels * group_features + take(term, group_features);
    take_position(term, s.window, tap);
  } else {
    if (s.taps_major) k = take(at, s.features);
    c = take(at, group_channels);
    take_position(at, s.window, tap);
    if (!s.taps_major) k = at;
    take_position(term, s.y, out);
    sample = term + (s.copies > 1 ? at * (s.batch / s.copies) : 0);
  }
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    int64 shift = int64(tap[axis]) * s.dilation[axis] - s.pad_low[axis];
    if (s.op == DGRAD) {
      int64 scaled = in[axis] - shift;
      if (scaled < 0 || scaled % s.stride[axis] || scaled / s.stride[axis] >= s.y[axis]) return 0;
      out[axis] = scaled / s.stride[axis];
    } else {
      int64 position = int64(out[axis]) * s.stride[axis] + shift;
      if (position < 0 || position >= s.x[axis]) return 0;
      in[axis] = position;
    }
  }
  int channel = k / group_features * group_channels + c;
  PrologueSteps<1> steps;
  steps.load<SAMPLE>(operands, {0, int64(sample) * s.channels, channel}, true);
  x += flatten(sample, s.x, in) * s.channels + channel;
  y += flatten(sample, s.y, out) * s.features + k;
  w += s.taps_major ? (flatten(0, s.window, tap) * group_channels + c) * s.features + k
                    : flatten(k, s.window, tap) * group_channels + c;
  const Element* other = s.op != WGRAD ? w : s.prologue_of_y ? x : y;
  return double(through_prologue(load_one(s.op == DGRAD || s.prologue_of_y ? y : x), steps)) *
         load_one(other);
}

// The output at `at`, through the epilogue. Only the block's first thread gets it.
Real output(const Shape& shape, const Element* x, const Element* w, const Element* y,
            const Addresses& operands, int64 terms, int64 at, Real& kept) {
  __shared__ double shared[1024];
  double sum = 0;
  for (int64 term = threadIdx.x; term < terms; term += blockDim.x) {
    sum += product(shape, x, w, y, operands, at, term);
  }
  for (int half = blockDim.x / 2; half > 0; half /= 2) {
    shared[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += shared[threadIdx.x + half];
    __syncthreads();
  }
  int channels = shape.op == DGRAD ? shape.channels : shape.features;
  int64 sample = Epilogue::COUNT > 0 ? at / channels / shape.sample_pixels : 0;
  Steps<1> steps;
  steps.load<CHANNEL | SAMPLE | FULL>(operands, {at, sample * channels, int(at % channels)},
                                      threadIdx.x == 0);
  return steps.apply(0, sum, kept);
}

// Unless `gate_width` is 0, the result is the gate's product, with that many channels.
extern "C" __global__ __launch_bounds__(1024) void direct(
    Shape shape, const Element* x, const Element* w, const Element* y, Addresses operands,
    OUTPUT* result, Result* saved, int64 outputs, int64 samples, int64 terms, int64 gate_width) {
  for (int64 i = blockIdx.x; i < samples; i += gridDim.x) {
    int64 at = sample_position(i, samples, outputs);
    bool gates = GATED && gate_width;
    int64 first = gates ? 2 * at - at % gate_width : at;
    Real kept, value = output(shape, x, w, y, operands, terms, first, kept);
    if (gates)
      value =
          gate(Gate{}, value, output(shape, x, w, y, operands, terms, first + gate_width, kept));
    if (threadIdx.x > 0) continue;
    store<1>(result + at, &value);
    if (SAVED_AT >= 0) store<1>(saved + at, &kept);
  }
}
