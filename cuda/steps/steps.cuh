// Applies a list of steps, or its derivative: the one routine that every kernel calls.
// source.cc supplies PROLOGUE, EPILOGUE, GATE, STEPS_TO_DX and SAVED_AT.
#pragma once

#include "kinds.cuh"

constexpr int MAX_STEPS = 6;

// The extents of an operand, as bits. NONE also stands for one that this call is not given.
enum { NONE = 0, CHANNEL = 1, SAMPLE = 2, FULL = 4 };

template <int EXTENT_, typename Type_>
struct Buffer {
  static constexpr int EXTENT = EXTENT_;
  using Type = Type_;
};

// By step.
struct Addresses {
  void* of[MAX_STEPS];
};

// Where a vector of values starts, in an operand of each extent.
struct Position {
  int64 element, sample_start;
  int channel;
};

template <typename Kind_, typename Operand_, typename Gradient_, bool PULLS_BACK, bool AT_OUTPUT,
          int HIGH, int LOW>
struct Step {
  using Kind = Kind_;
  using Operand = Operand_;
  using Gradient = Gradient_;

  static Real constant() { return __hiloint2double(HIGH, LOW); }
  static Real apply(Real z, Real p) {
    if constexpr (!PULLS_BACK) return Kind::apply(z, p);
    if constexpr (Kind::READS_OUTPUT && !AT_OUTPUT) p = Kind::apply(p, constant());
    return Kind::gradient(z, p, constant());
  }
};

template <typename... Each>
struct List {
  static constexpr int COUNT = sizeof...(Each);
};
using Prologue = PROLOGUE;
using Epilogue = EPILOGUE;
using StepsToDx = STEPS_TO_DX;  // Of a backward call.
using Gate = GATE;
constexpr bool GATED = Gate::COUNT > 0;

Real gate(List<>, Real, Real) { return 0; }
template <typename First, typename Second>
Real gate(List<First, Second>, Real first, Real second) {
  return First::apply(first, First::constant()) * Second::apply(second, Second::constant());
}

// The steps from number AT on, with their operands for N neighbouring channels. What a kernel never
// uses of these costs nothing.
template <int N, typename L = Epilogue, int AT = 0>
struct Steps {
  template <int EXTENTS>
  void load(const Addresses&, Position, bool, int = 0) {}
  template <typename Visit>
  void for_each_full_word(Visit) {}
  template <typename Visit>
  static void for_each_step(Visit) {}
  static void prefetch(const Addresses&, int64) {}
  Real parameter(int) const { return 0; }
  template <int FROM = 0>
  Real apply(int, Real z, Real&) const {
    return z;
  }
  template <int SAVED = SAVED_AT>
  Real gradient(int, Real dy, Real, Real* = nullptr) const {
    return dy;
  }
};

template <int N, int AT, typename First, typename... Rest>
struct Steps<N, List<First, Rest...>, AT> {
  using Kind = typename First::Kind;
  using Type = typename First::Operand::Type;
  using Later = Steps<N, List<Rest...>, AT + 1>;
  static constexpr int EXTENT = First::Operand::EXTENT;

  Raw<N, Type> operand;
  Later later;

  // A vector may run round the end of a row of `wrapping` channels, unless that is 0.
  template <int EXTENTS>
  void load(const Addresses& operands, Position at, bool wanted, int wrapping = 0) {
    if constexpr ((EXTENT & EXTENTS) != 0) {
      auto* from = static_cast<const Type*>(operands.of[AT]);
      if (EXTENT == SAMPLE) from += at.sample_start;
      if (EXTENT != FULL && wrapping) {
        operand.load_round(from, at.channel, wrapping, wanted);
      } else {
        operand.load(from + (EXTENT == FULL ? at.element : at.channel), wanted);
      }
    }
    later.template load<EXTENTS>(operands, at, wanted, wrapping);
  }

  template <typename Visit>
  void for_each_full_word(Visit visit) {
    if constexpr (EXTENT == FULL) operand.for_each_word(visit);
    later.for_each_full_word(visit);
  }

  template <typename Visit>
  static void for_each_step(Visit visit) {
    visit(First{}, AT);
    Later::for_each_step(visit);
  }

  // Of the full operands.
  static void prefetch(const Addresses& operands, int64 element) {
    if constexpr (EXTENT == FULL)
      prefetch_to_l2(static_cast<const Type*>(operands.of[AT]) + element);
    Later::prefetch(operands, element);
  }

  Real parameter(int i) const {
    if constexpr (EXTENT == NONE) return First::constant();
    return operand[i];
  }

  // z is value FROM of channel i. Value SAVED_AT goes to `saved`.
  template <int FROM = 0>
  Real apply(int i, Real z, Real& saved) const {
    if constexpr (AT == SAVED_AT) saved = z;
    if constexpr (AT >= FROM) z = First::apply(z, parameter(i));
    return later.template apply<FROM>(i, z, saved);
  }

  // Takes value SAVED and computes the later ones again. A step before it reads nothing, or reads
  // just that value as its output. The operands' gradients, unsummed, go to `of_operands`.
  template <int SAVED = SAVED_AT>
  Real gradient(int i, Real dy, Real value, Real* of_operands = nullptr) const {
    Real p = parameter(i), output = AT >= SAVED ? Kind::apply(value, p) : value;
    dy = later.template gradient<SAVED>(i, dy, output, of_operands);
    if (of_operands) of_operands[AT] = Kind::operand_gradient(dy, value, p);
    return Kind::gradient(dy, Kind::READS_OUTPUT ? output : value, p);
  }
};

template <int N>
using PrologueSteps = Steps<N, Prologue, Epilogue::COUNT>;

Real through_prologue(Real value, const PrologueSteps<1>& steps = {}) {
  Real unused;
  return steps.apply(0, value, unused);
}

// For a kernel whose sums start from the first step's operand.
template <int N>
void load_bias(const Addresses& operands, int channel, bool wanted, Real* values) {
  Steps<N> steps;
  steps.template load<CHANNEL>(operands, {0, 0, channel}, wanted);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = steps.parameter(i);
}

// Finishes N sums, which are value FROM, in place, and stores them.
template <int FROM, int N, typename L>
void store_through(const Steps<N, L>& steps, Real* sums, Result* result, Result* saved,
                   bool wanted = true) {
  Real kept[N];
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = steps.template apply<FROM>(i, sums[i], kept[i]);
  if (!wanted) return;
  store<N>(result, sums);
  if constexpr (KEEPS) store<N>(saved, kept);
}
