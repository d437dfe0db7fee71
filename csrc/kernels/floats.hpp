// Moving floats of each type between memory and float32 lanes.
#pragma once

#include "memory.hpp"

namespace fp8kit::core::FP8KIT_ISA {

constexpr Count lanes = sizeof(U32) / 4;
constexpr std::uint32_t float32_max = Float32::infinity - 1;

FP8KIT_INLINE U32 all(std::uint32_t word) { return splat<U32>(word); }
FP8KIT_INLINE F32 every(float value) { return value - F32{}; }  // exact for -0 too
FP8KIT_INLINE U8 bytes(int value) { return splat<U8>(std::uint8_t(value)); }
FP8KIT_INLINE U32 magnitude_of(F32 values) { return as<U32>(values) & Float32::magnitude_mask; }
FP8KIT_INLINE U32 sign_of(F32 values) { return as<U32>(values) & ~Float32::magnitude_mask; }

template <Type type>
FP8KIT_INLINE F32 load_floats(const char* from) {
  if constexpr (type == Type::float16) return load_float16(from);
  if constexpr (type == Type::bfloat16) return as<F32>(load_uint16(from) << 16);
  if constexpr (type == Type::float32) return load<F32>(from);
}

// Rounds to nearest even. A NaN must have no low bits set.
template <Type type>
FP8KIT_INLINE void store_floats(char* to, F32 values) {
  const U32 bits = as<U32>(values);
  if constexpr (type == Type::float16) store_float16(to, values);
  if constexpr (type == Type::bfloat16) store_uint16(to, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  if constexpr (type == Type::float32) store(to, bits);
  if constexpr (type == Type::float64) store_float64(to, values);
}

// Passes a compile-time constant to a generic lambda.
template <auto constant>
struct Known {
  static constexpr auto value = constant;
};

#define FP8KIT_UNROLLED _Pragma("GCC unroll 16") for

// Calls `body` with a count from 1 to `most`, as a compile-time constant.
template <int most, class Body>
FP8KIT_INLINE auto with_count(Count count, Body body) {
  if constexpr (most > 1)
    if (count < most) return with_count<most - 1>(count, body);
  return body(Known<most>{});
}

// Calls `body` with a rounding's kind of threshold, as a compile-time constant.
template <class Body>
FP8KIT_INLINE auto with_threshold(Rounding rounding, Body body) {
  const Threshold kind = rule_of(rounding).kind;
  if (kind == Threshold::random) return body(Known<Threshold::random>{});
  if (kind == Threshold::by_sign) return body(Known<Threshold::by_sign>{});
  if (kind == Threshold::by_parity) return body(Known<Threshold::by_parity>{});
  return body(Known<Threshold::constant>{});
}

// Calls `body` with a type that float32 holds, as a compile-time constant.
template <class Body>
FP8KIT_INLINE auto with_float_type(Type type, Body body) {
  if (type == Type::float16) return body(Known<Type::float16>{});
  if (type == Type::bfloat16) return body(Known<Type::bfloat16>{});
  return body(Known<Type::float32>{});
}

}  // namespace fp8kit::core::FP8KIT_ISA
