// Floats to codes, divided by their scales on the way where there are any.
#pragma once

#include "floats.hpp"
#ifdef FP8KIT_VECTOR_BYTES
#include "byte_rounder.hpp"
#endif

namespace fp8kit::core::FP8KIT_ISA {

// Loops take whole groups. The last few elements of a run go through a padded copy.
constexpr Count group = 4 * lanes;

// The elements of a run as float32 bits.
template <Type type, bool divided>
struct Floats {
  const char* source;
  const float* divisors;

  FP8KIT_INLINE U32 operator[](Count at) const {
    const F32 values = load_floats<type>(source + at * size_of(type));
    if constexpr (divided) return as<U32>(values / load<F32>(divisors + at));
    return as<U32>(values);
  }

  // The same, with the rules for quotients that are not finite: a finite value stays finite, and
  // under a NaN scale everything is zero. Hot loops call this only when they meet one.
  FP8KIT_INLINE U32 careful(Count at) const {
    if constexpr (!divided) return (*this)[at];
    const F32 values = load_floats<type>(source + at * size_of(type));
    const F32 scales = load<F32>(divisors + at);
    const U32 clamped = lesser(magnitude_of(values / scales), all(float32_max)) | sign_of(values);
    const U32 bits = magnitude_of(values) > float32_max ? as<U32>(values) : clamped;
    return magnitude_of(scales) > Float32::infinity ? U32{} : bits;
  }
};

// `Lanes32` and `Lanes64` give `encode_groups` a float layout, its vector, and how to load one.
template <Type type, bool divided>
struct Lanes32 {
  using Source = Float32;
  using V = U32;
  static constexpr Count element_size = size_of(type);
  Floats<type, divided> floats;

  FP8KIT_INLINE V operator[](Count at) const { return floats[at]; }
  FP8KIT_INLINE V careful(Count at) const { return floats.careful(at); }
  FP8KIT_INLINE static V random(const char* from) { return load_uint16(from); }
};

struct Lanes64 {
  using Source = Float64;
  using V = U64;
  static constexpr Count element_size = 8;
  Floats<Type::float64, false> floats;

  FP8KIT_INLINE V operator[](Count at) const { return load<V>(floats.source + at * 8); }
  FP8KIT_INLINE V careful(Count at) const { return (*this)[at]; }
  FP8KIT_INLINE static V random(const char* from) { return load_uint16_wide(from); }
};

// The codes of a `wide` format take two bytes or four.
template <class Lanes, Threshold kind, bool wide = false>
unsigned encode_groups(const Cast& cast, const EncodeRun& whole) {
  using Source = typename Lanes::Source;
  using Word = typename Source::Bits;
  using V = typename Lanes::V;
  constexpr Count step = sizeof(V) / sizeof(Word);

  const EncodeRun run = whole;  // a local copy, which the stores below cannot alias
  const Lanes values{{run.source, run.divisors}};
  const auto encoder = opaque(Encoder<Source, kind, V>(cast));
  const V infinity = opaque(splat<V>(Source::infinity));
  // In other formats than these, no value can take the short way.
  const V max_plain = cast.format.is_signed && cast.format.subnormals ? infinity - 1 : ~V{};
  const auto put = [&, size = cast.format.code_size()](Count at, V codes) FP8KIT_LAMBDA {
    if constexpr (!wide) return store_uint8(run.codes + at, codes);
    size == 2 ? store_uint16(run.codes + at * 2, codes) : store_uint32(run.codes + at * 4, codes);
  };
  unsigned findings = 0;

  for (Count at = 0; at < run.count; at += step) {
    prefetch<step * Lanes::element_size>(run.source + at * Lanes::element_size, run.prefetch);
    V random{};
    if constexpr (kind == Threshold::random) random = Lanes::random(run.random + at * 2);
    V bits = values[at];
    if (__builtin_expect(!any_above(encoder.magnitude_of(bits), max_plain), 1)) {
      put(at, encoder.round(bits, random));
    } else {
      bits = values.careful(at);
      if (any_above(encoder.magnitude_of(bits), infinity)) findings = found_nan;
      put(at, encoder(bits, random));
    }
  }
  return findings;
}

using EncodeLoop = unsigned (*)(const Cast&, const EncodeRun&);

template <class Lanes, bool may_be_wide = true>
EncodeLoop general_loop(const Cast& cast) {
  return with_threshold(cast.rounding, [&](auto kind) -> EncodeLoop {
    return cast.format.code_size() > 1 ? encode_groups<Lanes, kind.value, may_be_wide>
                                       : encode_groups<Lanes, kind.value>;
  });
}

#ifdef FP8KIT_VECTOR_BYTES
template <Type type, bool divided>
unsigned encode_in_bytes(const Cast& cast, const EncodeRun& whole) {
  constexpr Count size = size_of(type);
  constexpr bool loaded = type == Type::bfloat16 && !divided;
  const EncodeRun run = whole;
  const Floats<type, divided> floats{run.source, run.divisors};
  const auto rounder = opaque(ByteRounder(cast));
  const auto top_halves = [&](Count at) {
    if constexpr (loaded) return load<U16>(run.source + at * size);
    return rounder.round_to_odd(floats[at], floats[at + lanes]);
  };
  for (Count at = 0; at < run.count; at += group) {
    prefetch<group * size>(run.source + at * size, run.prefetch);
    const U16 first = top_halves(at), second = top_halves(at + 2 * lanes);
    if (__builtin_expect(!rounder.are_finite(first, second), 0)) {
      // Where there is one Inf or NaN there are often more, so the rest takes the general loop.
      const float* divisors = divided ? run.divisors + at : nullptr;
      return encode_groups<Lanes32<type, divided>, Threshold::constant>(
          cast, {run.source + at * size, type, divisors, nullptr, run.codes + at, run.count - at,
                 run.prefetch});
    }
    const U8 codes = rounder(first, second);
    store(run.codes + at, loaded ? in_order(codes) : in_order_twice(codes));
  }
  return 0;
}
#endif

// For casts that float32 does not span, such as those to e8m0fnu.
template <Type type, bool divided>
unsigned encode_through_float64(const Cast& cast, const EncodeRun& run) {
  constexpr Count piece = 512;
  alignas(64) char wide[piece * 8];
  const Floats<type, divided> floats{run.source, run.divisors};
  unsigned findings = 0;
  for (Count start = 0; start < run.count; start += piece) {
    const Count count = lesser(piece, run.count - start);
    for (Count at = 0; at < count; at += lanes)
      store_float64(wide + at * 8, as<F32>(floats.careful(start + at)));
    const char* random = run.random ? run.random + start * 2 : nullptr;
    char* const codes = run.codes + start * cast.format.code_size();
    findings |=
        general_loop<Lanes64>(cast)(cast, {wide, Type::float64, nullptr, random, codes, count, 0});
  }
  return findings;
}

template <Type type, bool divided>
EncodeLoop loop_for(const Cast& cast) {
  if (!spans<Float32>(cast)) return encode_through_float64<type, divided>;
#ifdef FP8KIT_VECTOR_BYTES
  if (ByteRounder::takes(cast)) return encode_in_bytes<type, divided>;
#endif
  return general_loop<Lanes32<type, divided>, !divided>(cast);
}

inline unsigned encode(const Cast& cast, const EncodeRun& run) {
  const EncodeLoop loop = run.type == Type::float64
                              ? general_loop<Lanes64>(cast)
                              : with_float_type(run.type, [&](auto type) {
                                  return run.divisors ? loop_for<type.value, true>(cast)
                                                      : loop_for<type.value, false>(cast);
                                });
  EncodeRun part = run;
  const Count rest = run.count % group, done = run.count - rest;
  part.count = done;
  unsigned findings = done ? loop(cast, part) : 0;
  if (rest) {
    char source[group * 8] = {}, random[group * 2] = {}, codes[group * 4];
    std::memcpy(source, run.source + done * size_of(run.type), rest * size_of(run.type));
    if (run.random) std::memcpy(random, run.random + done * 2, rest * 2);
    const float* divisors = run.divisors ? run.divisors + done : nullptr;
    findings |= loop(cast, {source, run.type, divisors, random, codes, group, 0});
    const Count size = cast.format.code_size();
    std::memcpy(run.codes + done * size, codes, rest * size);
  }
  return findings;
}

}  // namespace fp8kit::core::FP8KIT_ISA
