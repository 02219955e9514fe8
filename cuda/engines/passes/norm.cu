// A layer or RMS norm over the channels with the steps after it, or their backward pass, in one
// pass over memory. The constants come from norm.cc.
//
// ROW_LANES neighbouring threads hold a row in registers, PIECES vectors each. Blocks stay
// resident, and load their next rows before they work on those that have arrived.
#include "steps.cuh"

constexpr int VECTOR = 16 / sizeof(Element), OWN = PIECES * VECTOR, SLOTS = THREADS / ROW_LANES;
constexpr int STEPS = Epilogue::COUNT > 0 ? Epilogue::COUNT : 1;

// As NormEngine::run fills it. A matrix has one row of each operand.
struct Tensors {
  const Element* x;
  Result* y;  // dy, in the backward pass.
  Element* dx;
  float* partials;  // Each block's column sums, for one gradient after another.
  Addresses operands;
  int64 rows, row_blocks;
  double epsilon;
};

int channel_of(int piece) { return (piece * ROW_LANES + threadIdx.x % ROW_LANES) * VECTOR; }
bool is_real(int piece) { return ROW_LANES * OWN == CHANNELS || channel_of(piece) < CHANNELS; }

float mean_of_row(float part) {
#pragma unroll
  for (int apart = 1; apart < ROW_LANES; apart *= 2) part += __shfl_xor_sync(~0u, part, apart);
  return part * (1.0f / CHANNELS);
}

struct Scaling {
  float factor;
  bool clamped;  // So that the factor does not depend on the row.
};

// Beyond the matrix and the channels, it holds zeros.
struct Row {
  int64 start;
  bool inside;
  Raw<VECTOR> x[PIECES];
  Raw<VECTOR, Result> dy[PIECES];

  Row(const Tensors& t, int64 matrix, int64 group) {
    int64 row = group * SLOTS + threadIdx.x / ROW_LANES;
    start = (matrix * t.rows + row) * CHANNELS, inside = group >= 0 && row < t.rows;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      x[piece].load(t.x + start + channel_of(piece), holds(piece));
      if (BACKWARD) dy[piece].load(t.y + start + channel_of(piece), holds(piece));
    }
  }

  bool holds(int piece) const { return inside && is_real(piece); }

  Scaling normalise(float* values, float epsilon) const {
    float sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) sum += values[i] = x[i / VECTOR][i % VECTOR];
    float mean = CENTRES ? mean_of_row(sum) : 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      values[i] = is_real(i / VECTOR) ? values[i] - mean : 0;
      squares += values[i] * values[i];
    }
    float spread = mean_of_row(squares) + (CLAMPS ? 0 : epsilon);
    bool clamped = CLAMPS && spread < epsilon;
    float factor = inside ? 1 / sqrt(clamped ? epsilon : spread) : 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) values[i] *= factor;
    return {factor, clamped};
  }
};

using RowSteps = Steps<VECTOR>[PIECES];

void forward(const Tensors& t, const Row& row, const RowSteps& steps) {
  float z[OWN];
  row.normalise(z, t.epsilon);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    Result* to = t.y + row.start + channel_of(piece);
    store_through<0>(steps[piece], z + piece * VECTOR, to, to, row.holds(piece));
  }
}

void backward(const Tensors& t, const Row& row, const RowSteps& steps, float (&sums)[STEPS][OWN]) {
  float z[OWN], dz[OWN], total = 0, along_z = 0;
  auto [factor, clamped] = row.normalise(z, t.epsilon);
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    float of_operands[STEPS] = {}, dy = row.dy[i / VECTOR][i % VECTOR];
    dz[i] = steps[i / VECTOR].gradient<0>(i % VECTOR, dy, z[i], of_operands);
    total += dz[i], along_z += dz[i] * z[i];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) sums[step][i] += of_operands[step];
  }
  float mean = CENTRES ? mean_of_row(total) : 0, slope = mean_of_row(clamped ? 0 : along_z);
#pragma unroll
  for (int i = 0; i < OWN; ++i) dz[i] = factor * (dz[i] - mean - slope * z[i]);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    if (row.holds(piece)) store<VECTOR>(t.dx + row.start + channel_of(piece), dz + piece * VECTOR);
  }
}

void write_column_sums(const float* sums, float* row) {
  constexpr int WARPS = THREADS / 32;
  __shared__ float by_warp[WARPS][ROW_LANES * OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    float sum = sums[i];
#pragma unroll
    for (int apart = ROW_LANES; apart < 32; apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
    if (threadIdx.x % 32 < ROW_LANES)
      by_warp[threadIdx.x / 32][channel_of(i / VECTOR) + i % VECTOR] = sum;
  }
  __syncthreads();
  for (int channel = threadIdx.x; channel < CHANNELS; channel += THREADS) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += by_warp[warp][channel];
    row[channel] = total;
  }
  __syncthreads();
}

// Rows are taken last to first, as in pointwise.cu.
extern "C" __global__ __launch_bounds__(THREADS) void norm_pass(Tensors t) {
  int64 matrix = blockIdx.x / t.row_blocks;
  int64 group = (t.rows - 1) / SLOTS - blockIdx.x % t.row_blocks;
  Row next(t, matrix, group);
  RowSteps steps;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    Position at{0, matrix * CHANNELS, channel_of(piece)};
    steps[piece].load<SAMPLE>(t.operands, at, is_real(piece));
  }
  float sums[STEPS][OWN] = {};
#pragma unroll 1
  while (group >= 0) {
    Row row = next;
    next = Row(t, matrix, group -= t.row_blocks);
    BACKWARD ? backward(t, row, steps, sums) : forward(t, row, steps);
  }
  float* partials = t.partials + int64(blockIdx.x) * CHANNELS;
  Steps<VECTOR>::for_each_step([&](auto step, int index) {
    if constexpr (decltype(step)::Gradient::EXTENT == SAMPLE) {
      allow_next_kernel();
      write_column_sums(sums[index], partials);
      partials += int64(gridDim.x) * CHANNELS;
    }
  });
}
