// The gatherers of hopper.cu: wgrad, as products that sum over pixels and stay in registers.
//
// One side of a product is a few atoms, each a slab of the source under some tap. The other is some
// of the partner's channels.
#pragma once

#include "hopper_stages.cuh"

// The columns of the tables SHARES, PRODUCTS and ATOMS.
enum { FIRST_PRODUCT, END_PRODUCT, SUM_COUNT };
enum {
  SOURCE_OFFSET,
  ATOM_STRIDE,
  PARTNER_OFFSET,
  PARTNER_CHANNEL,
  COLUMNS,
  FIRST_SUM,
  FIRST_ATOM
};
enum { ATOM_TAP, ATOM_CHANNEL };  // The tap is -1 where the atom only fills the product's rows.

constexpr int COLUMN_STRIDE = SOURCE_AS_ROWS ? TARGET_STRIDE : SOURCE_STRIDE;

// Where in dw a sum belongs, or -1. Eight columns from a multiple of eight are all real or none is.
int weight_of(const Share& share, int product, int half, int column) {
  int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  int in_source = SOURCE_AS_ROWS ? row : column;
  const int* atom = ATOMS[PRODUCTS[product][FIRST_ATOM] + in_source / SOURCE_SLAB];
  int source = share.source + atom[ATOM_CHANNEL] + in_source % SOURCE_SLAB;
  int target = share.target + PRODUCTS[product][PARTNER_CHANNEL] + (SOURCE_AS_ROWS ? column : row);
  bool real = atom[ATOM_TAP] >= 0 && source < SOURCE_CHANNELS && target < TARGET_CHANNELS;
  return real ? share.weight(atom[ATOM_TAP], source, target) : -1;
}

template <int PRODUCT>
void write_partial_sums(float* row, const Share& share, const float* sums) {
#pragma unroll
  for (int i = 0; i < PRODUCTS[PRODUCT][COLUMNS] / 2; i += 2) {
    int at = weight_of(share, PRODUCT, i / 2 % 2, i / 4 * 8);
    if (at < 0) continue;
    float* to = row + at + threadIdx.x % 4 * 2 * COLUMN_STRIDE;
    if constexpr (COLUMN_STRIDE == 1) {
      *reinterpret_cast<Words<8>*>(to) = {__float_as_uint(sums[i]), __float_as_uint(sums[i + 1])};
    } else {
      to[0] = sums[i], to[COLUMN_STRIDE] = sums[i + 1];
    }
  }
}

// Neighbouring threads trade pairs, so that four of them write a whole sector of 32 bytes.
template <int PRODUCT>
void write_weights(Element* dw, const Share& share, const float* sums) {
  bool odd = threadIdx.x % 2;
#pragma unroll
  for (int i = 0; i < PRODUCTS[PRODUCT][COLUMNS] / 8; ++i) {
    const float* pairs = sums + i / 2 * 8 + i % 2 * 2;
    unsigned left = Element::word(pairs, 2, 0), right = Element::word(pairs + 4, 2, 0);
    unsigned traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
    int at = weight_of(share, PRODUCT, i % 2, i / 2 * 16);
    if (at < 0 || weight_of(share, PRODUCT, i % 2, i / 2 * 16 + 8) < 0 && odd) continue;
    *reinterpret_cast<Words<8>*>(dw + at + odd * 8 + threadIdx.x % 4 / 2 * 4) = {
        odd ? traded : left, odd ? right : traded};
  }
}

template <int PRODUCT, int END>
void write_products(void* to, int64 row, const Share& share, const float* sums) {
  const float* own = sums + PRODUCTS[PRODUCT][FIRST_SUM];
  if constexpr (COPIES > 1 && !WIDE_DW) {
    write_weights<PRODUCT>(static_cast<Element*>(to) + row * WEIGHTS, share, own);
  } else {
    write_partial_sums<PRODUCT>(static_cast<float*>(to) + row * (COPIES > 1 ? WEIGHTS : SUMS_WIDTH),
                                share, own);
  }
  if constexpr (PRODUCT + 1 < END) write_products<PRODUCT + 1, END>(to, row, share, sums);
}

template <int PRODUCT, int END>
void add_products(float* sums, int stage, Patch<2> patch) {
  const int* place = PRODUCTS[PRODUCT];
  Matrix source =
      patch.source(stage, place[ATOM_STRIDE]).shifted(place[SOURCE_OFFSET] + patch.in_source());
  Matrix partner = patch.partner(stage).shifted(place[PARTNER_OFFSET] + patch.in_partner());
  multiply<true, PRODUCTS[PRODUCT][COLUMNS]>(sums + place[FIRST_SUM],
                                             SOURCE_AS_ROWS ? source : partner,
                                             SOURCE_AS_ROWS ? partner : source);
  if constexpr (PRODUCT + 1 < END) add_products<PRODUCT + 1, END>(sums, stage, patch);
}

template <int GATHERER = 0>
void gather(const Tensors& tensors, const Share& share, int gatherer) {
  if constexpr (GATHERER + 1 < GATHERERS) {
    if (gatherer != GATHERER) return gather<GATHERER + 1>(tensors, share, gatherer);
  }
  constexpr int FIRST = SHARES[GATHERER][FIRST_PRODUCT], END = SHARES[GATHERER][END_PRODUCT];
  for (int tile = 0, row = share.worker;; row += share.workers) {
    float sums[SHARES[GATHERER][SUM_COUNT]] = {};
#pragma unroll 1
    for (int end = COPIES > 1 ? tile + RUN : share.tiles; tile < end; ++tile) {
      Stage stage(tile);
      wait(stage.ready, stage.parity);
      pin(sums);
      begin_products();
#pragma unroll
      for (int i = 0; i < Patch<2>::COUNT; ++i)
        add_products<FIRST, END>(sums, stage.start, Patch<2>(i));
      finish_products();
      pin(sums);
      stage.release();
    }
    write_products<FIRST, END>(tensors.sums, row, share, sums);
    if (COPIES == 1 || tile == share.tiles) return;
  }
}
