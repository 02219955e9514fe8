// The gatherers of hopper.cu for float32. wgmma cannot sum TF32 over lines, so each warp loads its
// own operands and multiplies them itself.
//
// A warp's *share* is ATOMS_EACH atoms, each a slab of the source under some tap, times SLABS_EACH
// slabs of the partner. PARTS warps have the same share, and take a tile's runs of eight in turn.
#pragma once

#include "hopper_stages.cuh"

// The columns of the tables SHARES and ATOMS.
enum { PARTNER_OFFSET, PARTNER_CHANNEL };
enum { SOURCE_OFFSET, ATOM_TAP, ATOM_CHANNEL };  // The tap is -1 where the atom only fills a share.

constexpr int SLAB = 32, LINE = 128;
constexpr int SHARE_COUNT = sizeof(SHARES) / sizeof(SHARES[0]);
constexpr int HALVES = SOURCE_CHANNELS > SLAB / 2 ? 2 : 1;  // Of a slab: the rows of one product.

// An atom times a slab. Sum [half][i][j] of a thread is for the source channel
// 16 * half + lane / 4 * 2 + j / 2 and the partner channel lane % 4 * 8 + j % 2 * 4 + i.
using Square = float[HALVES][4][4];

// A thread reads two neighbouring pixels of a run. The swizzle then keeps every load free of bank
// conflicts, whatever the tap.
int swizzled_line(int offset) { return offset ^ (offset >> 3 & 0x70); }
int own_pixels() { return threadIdx.x % 4 * 2 * LINE; }

void add_run(Square (&sums)[ATOMS_EACH][SLABS_EACH], const int* atoms, int source, int partner) {
  int across = threadIdx.x % 32 / 4;
  Words<16> columns[SLABS_EACH][2];
#pragma unroll
  for (int i = 0; i < 2 * SLABS_EACH; ++i) {
    int own = swizzled_line(own_pixels() + i % 2 * LINE + across * 16);
    columns[i / 2][i % 2] = *shared<Words<16>>(partner + own + i / 2 * PARTNER_BOX_BYTES);
  }
#pragma unroll
  for (int atom = 0; atom < ATOMS_EACH; ++atom) {
    int first = atoms[atom] + source;
    int lines[2] = {swizzled_line(first), swizzled_line(first + LINE)};
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      Words<8> near = *shared<Words<8>>(lines[0] ^ half * 64);
      Words<8> far = *shared<Words<8>>(lines[1] ^ half * 64);
#pragma unroll
      for (int i = 0; i < 4 * SLABS_EACH; ++i) {
        multiply_in_warp(sums[atom][i / 4][half][i % 4],
                         {near.word[0], near.word[1], far.word[0], far.word[1]},
                         {columns[i / 4][0].word[i % 4], columns[i / 4][1].word[i % 4]});
      }
    }
  }
}

// Adds up the parts of one square of every share, in the stages' memory. __syncthreads also waits
// for the other jobs to have ended.
void write_square(float* row, const Share& share, const Square& square, int atom, int slab) {
  constexpr int PITCH = SLAB + 1, ROWS = 16 * HALVES;
  auto at = [](int warp, int source, int partner) {
    return shared<float>(((warp * SLAB + source) * PITCH + partner) * 4);
  };
  int thread = threadIdx.x - 128 * (FEEDERS + WRITERS), lane = thread % 32;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 16 * HALVES; ++i) {
    *at(thread / 32, i / 16 * 16 + lane / 4 * 2 + i % 4 / 2, lane % 4 * 8 + i % 2 * 4 + i / 4 % 4) =
        square[i / 16][i / 4 % 4][i % 4];
  }
  __syncthreads();
#pragma unroll 2
  for (unsigned i = thread; i < SHARE_COUNT * ROWS * SLAB; i += 128 * GATHERERS) {
    int one = i / (ROWS * SLAB);
    int source = TARGET_STRIDE == 1 ? i / SLAB % ROWS : i % ROWS;
    int partner = TARGET_STRIDE == 1 ? i % SLAB : i / ROWS % SLAB;
    float total = 0;
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
      total += *at(part * SHARE_COUNT + one, source, partner);
    const int* place = ATOMS[one * ATOMS_EACH + atom];
    source += share.source + place[ATOM_CHANNEL];
    partner += share.target + SHARES[one][PARTNER_CHANNEL] + slab * SLAB;
    if (place[ATOM_TAP] >= 0 && source < SOURCE_CHANNELS && partner < TARGET_CHANNELS)
      row[share.weight(place[ATOM_TAP], source, partner)] = total;
  }
}

void gather(const Tensors& tensors, const Share& share, int gatherer) {
  int warp = 4 * gatherer + threadIdx.x % 128 / 32;
  int own = warp % SHARE_COUNT, part = warp / SHARE_COUNT, atoms[ATOMS_EACH];
#pragma unroll
  for (int i = 0; i < ATOMS_EACH; ++i)
    atoms[i] = ATOMS[own * ATOMS_EACH + i][SOURCE_OFFSET] + own_pixels() + threadIdx.x % 32 / 4 * 8;
  int partner = SHARES[own][PARTNER_OFFSET];
  Square sums[ATOMS_EACH][SLABS_EACH] = {};
#pragma unroll 1
  for (int tile = 0; tile < share.tiles; ++tile) {
    Stage stage(tile);
    wait(stage.ready, stage.parity);
#pragma unroll 1
    for (int run = part; run < Patch<1>::COUNT && part < PARTS; run += PARTS) {
      add_run(sums, atoms, stage.start + Patch<1>(run).in_source(),
              stage.start + partner + run * 8 * LINE);
    }
    stage.release();
  }
  float* row = static_cast<float*>(tensors.sums) + int64(share.worker) * SUMS_WIDTH;
#pragma unroll
  for (int i = 0; i < ATOMS_EACH * SLABS_EACH; ++i)
    write_square(row, share, sums[i / SLABS_EACH][i % SLABS_EACH], i / SLABS_EACH, i % SLABS_EACH);
}
