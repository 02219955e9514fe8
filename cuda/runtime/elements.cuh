// Moves vectors between memory and registers, where they are float32 or wider.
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
template <int N, typename Type>
constexpr int PIECE_OF = (N & -N) * sizeof(Type) > 16 ? 16 / sizeof(Type) : N & -N;

// A vector as it came from memory, so that loading and converting can be far apart.
template <int N, typename Type = Element>
struct Raw {
  static constexpr int PIECE = PIECE_OF<N, Type>, BYTES = PIECE * sizeof(Type);
  static constexpr int WORDS = (BYTES + 3) / 4;
  unsigned words[N / PIECE][WORDS];

  void load(const Type* from, bool wanted = true) {
#pragma unroll
    for (int i = 0; i < N / PIECE; ++i) load_or_zero<BYTES>(from + i * PIECE, wanted, words[i]);
  }

  // From `first` on, going round a row of this width.
  void load_round(const Type* row, int first, int width, bool wanted) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      unsigned* to = words[i / PIECE] + i % PIECE * sizeof(Type) / 4;
      bool upper = sizeof(Type) == 2 && i % PIECE % 2;
      unsigned lower = upper ? *to : 0;
      load_or_zero<sizeof(Type)>(row + (first + i) % width, wanted, to);
      if (upper) *to = *to << 16 | lower;
    }
  }

  // For memory that the kernel may also write, which rules out the read-only path of `load`.
  void read(const Type* from) {
#pragma unroll
    for (int i = 0; i < N / PIECE; ++i) {
      if constexpr (BYTES == 2) {
        words[i][0] = *reinterpret_cast<const unsigned short*>(from + i);
      } else {
        Words<BYTES> piece = *reinterpret_cast<const Words<BYTES>*>(from + i * PIECE);
#pragma unroll
        for (int j = 0; j < WORDS; ++j) words[i][j] = piece.word[j];
      }
    }
  }

  template <typename Visit>
  void for_each_word(Visit visit) {
#pragma unroll
    for (int i = 0; i < N / PIECE * WORDS; ++i) visit(words[i / WORDS][i % WORDS]);
  }

  Real operator[](int i) const { return Type::get(words[i / PIECE], i % PIECE); }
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

template <int N, typename Type>
void store(Type* to, const Real* values) {
  constexpr int PIECE = PIECE_OF<N, Type>, BYTES = PIECE * sizeof(Type);
#pragma unroll
  for (int i = 0; i < N; i += PIECE) {
    if constexpr (BYTES == 2) {
      *reinterpret_cast<unsigned short*>(to + i) = Type::word(values + i, 1, 0);
    } else {
      Words<BYTES> piece;
#pragma unroll
      for (int j = 0; j < BYTES / 4; ++j) piece.word[j] = Type::word(values + i, PIECE, j);
      *reinterpret_cast<Words<BYTES>*>(to + i) = piece;
    }
  }
}

// Value i of `count`, after its rounding.
template <typename Type>
float as_stored(const float* values, int count, int i) {
  constexpr int IN_WORD = 4 / sizeof(Type);
  if (count % IN_WORD) values += i, count = 1, i = 0;
  unsigned word = Type::word(values, count, i / IN_WORD);
  return Type::get(&word, i % IN_WORD);
}

void store_one(Element* to, Real value) { store<1>(to, &value); }
