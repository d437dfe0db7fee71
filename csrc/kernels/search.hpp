// The scale of least squared error, by the rule "search" of `docs/numerics.md`.
//
// A lane is a candidate, so every sum runs in the order of the elements on every instruction set.
#pragma once

#include "nearest.hpp"
#include "scale.hpp"

namespace fp8kit::core::FP8KIT_ISA {

constexpr Count most_candidates = 32;
constexpr Count summed_run = 128;  // errors that are added in float32

// How far a coded scale's candidates are from the plain one. Whole vectors are loaded.
constexpr int code_steps[16] = {0, -1, -2, 1, 2, 3, 4, 5, 6};
FP8KIT_INLINE int count_coded_candidates(const ScaleType& type) {
  return type.powers_of_two ? 3 : 9;
}
FP8KIT_INLINE int least_candidate(const ScaleType& type) {
  return type.powers_of_two ? 0 : 1 << type.format.mantissa_bits;
}

// Stores a block's candidates as scales of their type, the plain one first, and counts them.
inline Count list_candidates(const ScaleType& type, const char* plain, char* stored) {
  if (type.element == Type::code) {
    const int least = least_candidate(type), most = type.format.max_code();
    for (int at = 0; at < 16; ++at)
      stored[at] = char(lesser(greater(std::uint8_t(*plain) + code_steps[at], least), most));
    return count_coded_candidates(type);
  }
  float factors[most_candidates], first[lanes];
  for (Count at = 0; at < most_candidates; ++at) factors[at] = 1 + float(at) / most_candidates;
  store(first, load_scales(plain, type, 1));
  for (Count at = 0; at < most_candidates; at += lanes) {
    const U32 product = lesser(as<U32>(load<F32>(factors + at) * first[0]), all(float32_max));
    with_float_type(type.element, [&](auto known) {
      store_floats<known.value>(stored + at * type.size(), as<F32>(round_up(known.value, product)));
    });
  }
  return most_candidates;
}

template <Type type>
void search_block(const Nearest& nearest, const ScaleType& kind, const SearchRun& run) {
  char stored[most_candidates * 4];
  const Count count = list_candidates(kind, run.scale, stored);
  float scales[most_candidates], magnitudes[summed_run], sums[most_candidates];
  double errors[most_candidates];
  for (Count at = 0; at < count; ++at) errors[at] = 0;
  for (Count at = 0; at < count; at += lanes)
    store(scales + at, load_scales(stored + at * kind.size(), kind, lanes));

  for (Count start = 0; start < run.count; start += summed_run) {
    const Count length = lesser(summed_run, run.count - start);
    for (Count at = 0; at < length; at += lanes) {
      const char* const from = run.source + (start + at) * size_of(type);
      char buffer[sizeof(U32)];
      const bool whole = at + lanes <= length;
      store(magnitudes + at,
            magnitude_of(load_floats<type>(
                whole ? from : padded(buffer, from, (length - at) * size_of(type)))));
    }
    for (Count first = 0; first < count; first += lanes) {
      const F32 scale = load<F32>(scales + first);
      F32 sum{};
      for (Count at = 0; at < length; ++at) {
        const F32 magnitude = every(magnitudes[at]) / scale;
        const F32 error = magnitude - nearest.of_magnitude(magnitude);
        sum += run.weights ? error * error * load<float>(run.weights + start + at) : error * error;
      }
      store(sums + first, sum);
    }
    for (Count at = 0; at < count; ++at) errors[at] += sums[at];
  }

  Count best = 0;
  double least = errors[0] * (double(scales[0]) * scales[0]);
  for (Count at = 1; at < count; ++at) {
    const double error = errors[at] * (double(scales[at]) * scales[at]);
    best = error < least ? at : best;
    least = error < least ? error : least;
  }
  for (Count at = 0; at < kind.size(); ++at) run.scale[at] = stored[best * kind.size() + at];
}

inline void search(const Format& format, const ScaleType& kind, const SearchRun& run) {
  const Nearest nearest(format);
  with_float_type(run.type, [&](auto known) { search_block<known.value>(nearest, kind, run); });
}

}  // namespace fp8kit::core::FP8KIT_ISA
