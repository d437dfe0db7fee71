// Floats to the values of a signed format, with no codes in memory between the two.
#pragma once

#include "decode.hpp"
#include "encode.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// V has the bits of a float of the layout `Source`, and F its values.
template <class Source, Threshold kind, class V, class F>
class ValueRounder {
  using Word = typename Source::Bits;

 public:
  FP8KIT_INLINE explicit ValueRounder(const Cast& cast)
      : format_(cast.format), encoder_(cast), value_of_(cast.format) {
    max_ = as<V>(value_of_(splat<V>(Word(cast.max_code))));
    // Zero wraps around to the top when 1 is taken from it, unless it must lose its sign.
    wrap_ = splat<V>(Word(format_.nan != Nan::negative_zero));
    const Word normal = Word(format_.min_exponent() + Source::bias) << Source::fraction_bits;
    least_normal_ = splat<V>(format_.mantissa_bits ? normal : Source::magnitude_mask) - wrap_;
  }

  FP8KIT_INLINE bool are_in_range(V bits) const {
    return !any_above(encoder_.magnitude_of(bits), max_);
  }

  FP8KIT_INLINE F round_in_range(V bits, V random) const {
    if (__builtin_expect(
            !any_above(least_normal_, encoder_.magnitude_of(encoder_.magnitude_of(bits) - wrap_)),
            1))
      return as<F>(encoder_.round_normal(bits, random));
    return value_of_(format_.subnormals ? encoder_.round(bits, random) : encoder_(bits, random));
  }

  // For any bits, but every NaN becomes the positive quiet one. It cannot round stochastically.
  FP8KIT_INLINE F round_any(V bits) const {
    if (__builtin_expect(are_in_range(bits), 1)) return round_in_range(bits, V{});
    const V code = encoder_(bits), magnitude = code & Word(format_.magnitudes() - 1);
    const V nan = splat<V>(Source::quiet_nan), sign = bits ^ encoder_.magnitude_of(bits);
    const Word max_code = format_.max_code();
    V value = magnitude > max_code ? nan : as<V>(value_of_(code));
    if (format_.infinity) value = magnitude == max_code + 1 ? sign | Source::infinity : value;
    if (format_.nan == Nan::negative_zero) value = code == Word(format_.nan_code()) ? nan : value;
    return as<F>(V(encoder_.magnitude_of(bits) > Source::infinity ? nan : value));
  }

 private:
  Format format_;
  Encoder<Source, kind, V> encoder_;
  Rebiased<Source, V, F> value_of_;
  V max_, wrap_, least_normal_;
};

// Whether a `ValueRounder` can work on float32. On float64 it always can.
FP8KIT_INLINE bool rounds_in_float32(const Cast& cast) {
  return spans<Float32>(cast) && cast.format.bias > -127;
}

template <class Lanes, class F, Threshold kind>
Count round_vectors(const Cast& cast, const EncodeRun run) {
  using V = typename Lanes::V;
  constexpr Count size = Lanes::element_size, step = sizeof(V) / size;
  const auto rounder = opaque(ValueRounder<typename Lanes::Source, kind, V, F>(cast));
  Count at = 0;
  for (; at + step <= run.count; at += step) {
    prefetch<sizeof(V)>(run.source + at * size, run.prefetch);
    const V bits = load<V>(run.source + at * size);
    if (!rounder.are_in_range(bits)) break;
    V random{};
    if constexpr (kind == Threshold::random) random = Lanes::random(run.random + at * 2);
    store(run.codes + at * size, rounder.round_in_range(bits, random));
  }
  return at;
}

inline Count round_in_range(const Cast& cast, const EncodeRun& run) {
  if (!cast.format.is_signed) return 0;
  return with_threshold(cast.rounding, [&](auto kind) -> Count {
    if (run.type == Type::float64) return round_vectors<Lanes64, F64, kind.value>(cast, run);
    if (run.type != Type::float32 || !rounds_in_float32(cast)) return 0;
    return round_vectors<Lanes32<Type::float32, false>, F32, kind.value>(cast, run);
  });
}

}  // namespace fp8kit::core::FP8KIT_ISA
