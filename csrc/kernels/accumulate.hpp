// One step of an `Accumulator`: a group of exact products joins each running sum, which is then
// rounded once. Lanes are columns.
//
// The exact sum is first rounded to odd, in a float with at least two bits more than the format.
// The `Encoder` then rounds that float as it would the exact sum.
#pragma once

#include "round.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// A sum rounded to nearest, and exactly what that rounding lost.
template <class F>
struct TwoSum {
  F sum, error;

  FP8KIT_INLINE TwoSum(F a, F b) : sum(a + b) {
    const F from_b = sum - a;
    error = (a - (sum - from_b)) + (b - from_b);
  }
};

// The bits of `sum + error`, rounded to odd. An error that is NaN, as that of Inf is, is ignored.
template <class Source, class V, class F>
FP8KIT_INLINE V to_odd(F sum, F error) {
  const V bits = as<V>(sum), is_smaller = (bits ^ as<V>(error)) >> (Source::width - 1);
  return as<F>(V(as<V>(error) & Source::magnitude_mask)) > F{} ? (bits - is_smaller) | 1 : bits;
}

// One finite sum of any range, rounded to odd. It is kept as parts whose bits do not overlap.
[[gnu::noinline]] inline std::uint64_t sum_exactly(const GroupRun& run, Count row, Count column) {
  double parts[700] = {run.sums[row * group_tile + column]};  // more than there are bit places
  int count = 1;
  for (Count at = 0; at < run.group * group_tile; at += group_tile) {
    double term = double(run.values[0][at + row]) * run.values[1][at + column];
    int kept = 0;
    for (int part = 0; part < count; ++part) {
      const TwoSum added(term, parts[part]);
      term = added.sum;
      if (added.error != 0) parts[kept++] = added.error;
    }
    parts[kept] = term;
    count = kept + 1;
  }
  TwoSum top(parts[--count], 0.0);
  while (count && top.error == 0) top = TwoSum(top.sum, parts[--count]);
  return to_odd<Float64, std::uint64_t>(top.sum, top.error);
}

// The sums of a vector of columns, rounded to odd. Two float64 nearly always hold them exactly.
FP8KIT_INLINE U64 sum_group(const GroupRun& run, Count row, Count column) {
  F64 high = load_widened(run.sums + row * group_tile + column), low{}, lost{};
  for (Count at = 0; at < run.group * group_tile; at += group_tile) {
    const F64 product = load_widened(run.values[1] + at + column) * double(run.values[0][at + row]);
    const TwoSum first(high, product), second(low, first.error);
    high = first.sum, low = second.sum;
    lost += as<F64>(U64(as<U64>(second.error) & Float64::magnitude_mask));
  }
  const TwoSum whole(high, low);
  const U64 bits = low == low ? to_odd<Float64, U64>(whole.sum, whole.error) : as<U64>(high);
  const U64 is_inexact = lost > F64{} ? splat<U64>(std::uint64_t(1)) : U64{};
  if (__builtin_expect(!any_above(is_inexact, U64{}), 1)) return bits;

  std::uint64_t each[sizeof(U64) / 8], flags[sizeof(U64) / 8];
  store(each, bits), store(flags, is_inexact);
  for (Count lane = 0; lane < Count(sizeof(U64) / 8); ++lane)
    if (flags[lane]) each[lane] = sum_exactly(run, row, column + lane);
  return load<U64>(each);
}

// For single products that are exact in float32, which has twice as many lanes.
template <Threshold kind>
void accumulate_in_float32(const Cast& cast, const GroupRun run) {
  const auto rounder = opaque(ValueRounder<Float32, kind, U32, F32>(cast));
  for (Count row = 0; row < run.rows; ++row) {
    const F32 factor = every(run.values[0][row]);
    float* const sums = run.sums + row * group_tile;
    for (Count column = 0; column < run.columns; column += lanes) {
      const TwoSum added(load<F32>(sums + column), load<F32>(run.values[1] + column) * factor);
      store(sums + column, rounder.round_any(to_odd<Float32, U32>(added.sum, added.error)));
    }
  }
}

template <Threshold kind>
void accumulate_in_float64(const Cast& cast, const GroupRun run) {
  const auto rounder = opaque(ValueRounder<Float64, kind, U64, F64>(cast));
  for (Count row = 0; row < run.rows; ++row) {
    const double factor = run.values[0][row];
    float* const sums = run.sums + row * group_tile;
    for (Count column = 0; column < run.columns; column += sizeof(F64) / 8) {
      U64 bits;
      if (run.group == 1) {
        const F64 product = load_widened(run.values[1] + column) * factor;
        const TwoSum added(load_widened(sums + column), product);
        bits = to_odd<Float64, U64>(added.sum, added.error);
      } else {
        bits = sum_group(run, row, column);
      }
      store_narrowed(sums + column, rounder.round_any(bits));
    }
  }
}

inline void accumulate(const Cast& cast, const GroupRun& run) {
  const bool fits_float32 =
      run.group == 1 && run.are_short && rounds_in_float32(cast) && cast.format.mantissa_bits <= 21;
  with_threshold(cast.rounding, [&](auto kind) {
    if constexpr (kind.value != Threshold::random)
      (fits_float32 ? accumulate_in_float32<kind.value> : accumulate_in_float64<kind.value>)(cast,
                                                                                             run);
  });
}

}  // namespace fp8kit::core::FP8KIT_ISA
