// Between a code and each type of number, by way of its bits.
#pragma once

#include "decode.hpp"
#include "encode.hpp"
#include "operands.hpp"

namespace fp8kit::detail {

template <class To, class From>
FP8KIT_INLINE void copy_bytes(To& to, const From& from) {
  static_assert(sizeof(To) == sizeof(From), "the type's size is not that of the numbers it holds");
  __builtin_memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
}

template <class To, class From>
FP8KIT_INLINE To from_bytes(const From& from) {
  To to;
  copy_bytes(to, from);
  return to;
}

// An integer as a float64. Bits that do not fit set the last one, so no later rounding can tell.
template <class Integer>
FP8KIT_INLINE std::uint64_t integer_bits(Integer value) {
  std::uint64_t magnitude = std::uint64_t(value), sign = 0;
  if (magnitude == 0) return 0;
  if (std::is_signed_v<Integer> && magnitude >> 63) magnitude = 0 - magnitude, sign = 1;
  std::uint64_t exponent = Float64::bias + 63;
  for (unsigned step = 32; step > 0; step /= 2)
    if (magnitude >> (64 - step) == 0) magnitude <<= step, exponent -= step;
  const std::uint64_t significand = magnitude >> 11 | ((magnitude & 0x7ff) != 0);
  return sign << 63 | (((exponent - 1) << Float64::fraction_bits) + significand);
}

// A float32 truncated, then clamped to the integer's range. NaN gives 0.
template <class Integer>
FP8KIT_INLINE Integer truncate_bits(std::uint32_t bits) {
  const std::uint32_t magnitude = bits & Float32::magnitude_mask;
  const bool negative = bits != magnitude;
  const int exponent = int(magnitude >> Float32::fraction_bits) - Float32::bias;
  if (magnitude > Float32::infinity || exponent < 0) return 0;
  if (negative && !std::is_signed_v<Integer>) return 0;
  constexpr int digits = 8 * sizeof(Integer) - std::is_signed_v<Integer>;
  constexpr std::uint64_t max = ~std::uint64_t(0) >> (64 - digits);
  if (exponent >= digits) return Integer(negative ? ~max : max);
  const std::uint64_t whole =
      std::uint64_t(magnitude | Float32::implicit_bit) << 40 >> (63 - exponent);
  return Integer(negative ? 0 - whole : whole);
}

// A float32 rounded to nearest even in a 16-bit layout.
template <class Target>
FP8KIT_INLINE std::uint16_t narrow_bits(std::uint32_t bits) {
  constexpr Format format = {
      15 - Target::fraction_bits, Target::fraction_bits, Target::bias, Nan::ieee, true, true, true};
  const Encoder<Float32, Threshold::constant> encoder(
      {format, Rounding::nearest_even, Overflow::nonfinite, format.max_code()});
  return std::uint16_t(encoder(bits));
}

template <class Number>
constexpr bool is_16_bits = is_float16<Number>::value || is_bfloat16<Number>::value;
template <class Number>
constexpr bool fits_float32 =
    is_16_bits<Number> || std::is_same_v<Number, float> || std::is_same_v<Number, FloatBits>;

// A float or a 16-bit float, as the bits of a float32.
template <class Number>
FP8KIT_INLINE std::uint32_t float32_bits(const Number& value) {
  if constexpr (is_float16<Number>::value) {
    return widen_bits<Float16, Float32>(from_bytes<std::uint16_t>(value));
  } else if constexpr (is_bfloat16<Number>::value) {
    return std::uint32_t(from_bytes<std::uint16_t>(value)) << 16;
  } else {
    return from_bytes<std::uint32_t>(value);
  }
}

template <class Number>
FP8KIT_INLINE std::uint8_t encode_number(const Number& value, const Cast& cast,
                                         std::uint16_t random) {
  if constexpr (fits_float32<Number>) {
    return encode_float32(float32_bits(value), cast, random);
  } else if constexpr (std::is_same_v<Number, double>) {
    return encode_float64(from_bytes<std::uint64_t>(value), cast, random);
  } else {
    return encode_float64(integer_bits(value), cast, random);
  }
}

template <class Number>
FP8KIT_INLINE Number decode_number(std::uint8_t code, const Format& format) {
  const std::uint32_t bits = decode_float32(std::uint8_t(code & format.last_code()), format);
  if constexpr (is_float16<Number>::value) {
    return from_bytes<Number>(narrow_bits<Float16>(bits));
  } else if constexpr (is_bfloat16<Number>::value) {
    return from_bytes<Number>(narrow_bits<Bfloat16>(bits));
  } else if constexpr (std::is_same_v<Number, float>) {
    return from_bytes<float>(bits);
  } else if constexpr (std::is_same_v<Number, double>) {
    return from_bytes<double>(widen_bits<Float32, Float64>(bits));
  } else if constexpr (std::is_same_v<Number, bool>) {
    return (bits & Float32::magnitude_mask) != 0;
  } else {
    return truncate_bits<Number>(bits);
  }
}

}  // namespace fp8kit::detail
