// Moves vectors of ELEMENT between memory and registers, where they are float32 or wider.
#pragma once

#include "intrinsics.cuh"

using int64 = long long;

// Each type turns 32-bit words into values, and back.
struct bfloat16 {
  using Real = float;
  unsigned short bits;
  static float get(const unsigned* words, int i) {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
  static unsigned word(const float* values, int count, int i) {
    return pack_bfloat16(values[2 * i], count > 1 ? values[2 * i + 1] : 0);
  }
};

struct float16 {
  using Real = float;
  unsigned short bits;
  static float get(const unsigned* words, int i) {
    return float_from_half(i % 2 ? words[i / 2] >> 16 : words[i / 2]);
  }
  static unsigned word(const float* values, int count, int i) {
    return pack_float16(values[2 * i], count > 1 ? values[2 * i + 1] : 0);
  }
};

struct float32 {
  using Real = float;
  float value;
  static float get(const unsigned* words, int i) { return __uint_as_float(words[i]); }
  static unsigned word(const float* values, int, int i) { return __float_as_uint(values[i]); }
};

struct float64 {
  using Real = double;
  double value;
  static double get(const unsigned* words, int i) {
    return __hiloint2double(words[2 * i + 1], words[2 * i]);
  }
  static unsigned word(const double* values, int, int i) {
    return i % 2 ? __double2hiint(values[i / 2]) : __double2loint(values[i / 2]);
  }
};

using Element = ELEMENT;
using Real = Element::Real;

template <int BYTES>
struct alignas(BYTES) Words {
  unsigned word[BYTES / 4];
};

// N elements at a multiple of N move in the widest pieces that this alignment allows.
template <int N>
constexpr int PIECE = (N & -N) * sizeof(Element) > 16 ? 16 / sizeof(Element) : N & -N;

// A vector as it came from memory, so that loading and converting can be far apart.
template <int N>
struct Raw {
  static constexpr int BYTES = PIECE<N> * sizeof(Element);
  unsigned words[N / PIECE<N>][(BYTES + 3) / 4];

  void load(const Element* from, bool wanted = true) {
#pragma unroll
    for (int i = 0; i < N / PIECE<N>; ++i) {
      load_or_zero<BYTES>(from + i * PIECE<N>, wanted, words[i]);
    }
  }
  Real operator[](int i) const { return Element::get(words[i / PIECE<N>], i % PIECE<N>); }
};

template <int N>
void load(const Element* from, bool wanted, Real* values) {
  Raw<N> raw;
  raw.load(from, wanted);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = raw[i];
}

Real load_one(const Element* from) {
  Real value;
  load<1>(from, true, &value);
  return value;
}

template <int N>
void store(Element* to, const Real* values) {
  constexpr int BYTES = PIECE<N> * sizeof(Element);
#pragma unroll
  for (int i = 0; i < N; i += PIECE<N>) {
    if constexpr (BYTES == 2) {
      *reinterpret_cast<unsigned short*>(to + i) = Element::word(values + i, 1, 0);
    } else {
      Words<BYTES> piece;
#pragma unroll
      for (int j = 0; j < BYTES / 4; ++j) piece.word[j] = Element::word(values + i, PIECE<N>, j);
      *reinterpret_cast<Words<BYTES>*>(to + i) = piece;
    }
  }
}

void store_one(Element* to, Real value) { store<1>(to, &value); }
