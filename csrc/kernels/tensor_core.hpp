// One step of a tensor core: a group of products joins each running sum. Lanes are columns.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

FP8KIT_INLINE F32 power_of_two(I32 exponent) { return as<F32>(as<U32>(exponent + 127) << 23); }

template <int count>
FP8KIT_INLINE void add_group_to(const GroupRun& run, Count row, Count column) {
  const auto at = [&](Count line, int vector) {
    return line * group_tile + column + vector * lanes;
  };
  const std::int32_t* const row_exponents = run.exponents[0] + row;
  const float* const row_values = run.values[0] + row;

  F32 starts[count];
  I32 top[count];
  for (int v = 0; v < count; ++v) {
    starts[v] = load<F32>(run.sums + at(row, v));
    top[v] = greater(as<I32>(magnitude_of(starts[v]) >> 23), splat<I32>(1)) - 127;
  }
  for (Count k = 0; k < run.group; ++k)
    for (int v = 0; v < count; ++v)
      top[v] =
          greater(top[v], load<I32>(run.exponents[1] + at(k, v)) + row_exponents[k * group_tile]);

  // Times 2^shift, the kept bits are the integer part. A shift too large for one float32 factor
  // takes two, and then every product is zero.
  I32 shift[count], more[count];
  F32 factor[count], plain[count];
  U32 total[count];
  for (int v = 0; v < count; ++v) {
    shift[v] = lesser(run.kept_bits - top[v], splat<I32>(100));
    more[v] = run.kept_bits - top[v] - shift[v];
    factor[v] = power_of_two(shift[v]);
    total[v] = truncate(starts[v] * factor[v] * power_of_two(more[v]));
    plain[v] = starts[v];
  }
  for (Count k = 0; k < run.group; ++k) {
    for (int v = 0; v < count; ++v) {
      const F32 product = load<F32>(run.values[1] + at(k, v)) * row_values[k * group_tile];
      total[v] += truncate(product * factor[v]);
      plain[v] += product;  // only to find NaN and Inf
    }
  }
  for (int v = 0; v < count; ++v) {
    const F32 kept = as<F32>(as<U32>(to_float(total[v])) & ~0u << (23 - run.kept_bits));
    const F32 sum = kept * power_of_two(-shift[v]) * power_of_two(-more[v]);
    store(run.sums + at(row, v), magnitude_of(plain[v]) > float32_max ? plain[v] : sum);
  }
}

inline void add_group(const GroupRun& whole) {
  const GroupRun run = whole;  // a local copy, which the stores cannot alias
  for (Count row = 0; row < run.rows; ++row)
    for (Count column = 0; column < run.columns; column += 2 * lanes)
      add_group_to<2>(run, row, column);
}

}  // namespace fp8kit::core::FP8KIT_ISA
