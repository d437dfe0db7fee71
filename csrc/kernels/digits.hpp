// Writes groups of floats in fixed point, for `integers.hpp`. A lane is a group.
#pragma once

#include "transpose.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_VECTOR_BYTES
// The power of two that fits magnitudes up to `largest` into signed digits. It is never subnormal.
template <int digits>
FP8KIT_INLINE F32 unit_for(U32 largest) {
  constexpr std::uint32_t bits = 8 * digits - 2;
  // The largest such integer is 0x7f7f7f, which is less than 1% short of a power of two.
  const U32 exponent = as<U32>(as<F32>(largest) * 1.01f) & Float32::infinity;
  return as<F32>(U32(greater(exponent, all((bits + 1) << 23)) - (bits << 23)));
}

template <int digits>
Count split_into(const SplitRun& whole) {
  const SplitRun run = whole;  // a local copy, which stores cannot alias
  const F32 strictness = every(1 / run.tolerance);
  Count found = 0;
  for (Count first = 0; first < run.groups; first += lanes) {
    const Count* const starts = run.starts + first;
    U32 words[group_length], largest = {};
    for (Count at = 0; at < group_length; at += 4)
      load_transposed([&](int lane)
                          FP8KIT_LAMBDA { return run.values + run.first + starts[lane] + at; },
                      words + at);
    FP8KIT_UNROLLED(Count at = 0; at < group_length; ++at)
    largest = greater(largest, magnitude_of(as<F32>(words[at])));
    if (any_above(largest, as<U32>(every(0x1p90f)))) return -1;

    const F32 unit = unit_for<digits>(largest),
              per_unit = as<F32>(U32((254u << 23) - as<U32>(unit)));
    F32 scale = every(1), scaled_unit = largest == 0 ? F32{} : unit;
    if (run.scales) {
      // Within these limits, no element that the digits hold underflows or overflows when scaled.
      for (Count lane = 0; lane < lanes; ++lane)
        scale[lane] = run.scales[(run.first + starts[lane]) / group_length];
      if (any_above(magnitude_of(scale), all(float32_max))) return -1;
      scaled_unit *= scale;
      const auto is_zero = (largest == 0) | (scale == 0);
      const U32 checked = is_zero ? as<U32>(every(1)) : magnitude_of(scaled_unit);
      if (any_above(checked, as<U32>(every(0x1p90f))) ||
          any_above(as<U32>(every(0x1p-120f)), checked))
        return -1;
    }

    U32 total = {};
    for (Count at = 0; at < group_length; ++at) {
      const F32 value = as<F32>(words[at]);
      U32 integer = round_to_integers(value * per_unit);
      const F32 missed = multiply_add(to_float(integer), -unit, value);
      const U32 error = magnitude_of(missed * strictness);
      if (__builtin_expect(any_above(error, magnitude_of(value)), 0)) {
        const auto is_left = error > magnitude_of(value);
        const F32 left = (run.keeps_digits ? missed : value) * scale;
        for (Count lane = 0; lane < lanes; ++lane) {
          run.leftovers[found] = {left[lane], std::int32_t(run.first + starts[lane] + at)};
          found -= is_left[lane];  // which is -1 or 0
        }
        if (!run.keeps_digits) integer = is_left ? U32{} : integer;
      }
      total += integer;
      words[at] = (integer + 0x808080) ^ 0x808080;  // each byte is now a signed digit
    }

    store(run.tile->units + first, scaled_unit);
    store(run.tile->offsets + first, U32(-total * weight_bias));
    FP8KIT_UNROLLED(int digit = 0; digit < digits; ++digit)
    FP8KIT_UNROLLED(int word = 0; word < 4; ++word) {
      U32 joined = {};
      FP8KIT_UNROLLED(int byte = 0; byte < 4; ++byte)
      joined |= (words[word / 2 * 8 + 2 * byte + word % 2] >> 8 * digit & 0xff) << 8 * byte;
      store(run.tile->words[digit][word] + first, joined);
    }
  }
  return found;
}

inline Count split(const SplitRun& run) {
  return with_count<most_digits>(run.digits,
                                 [&](auto digits) { return split_into<digits.value>(run); });
}
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
