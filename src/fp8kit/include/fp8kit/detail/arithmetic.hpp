// float32 products and quotients, from bits to bits.
//
// They round to nearest even, keep subnormals, and give the max in place of an overflow. C++'s own
// operators would depend on the compiler's flags and the floating-point environment.
#pragma once

#include "lanes.hpp"
#include "ptx.hpp"

namespace fp8kit::detail {

constexpr std::uint32_t float32_sign = ~Float32::magnitude_mask;
constexpr std::uint32_t float32_max = Float32::infinity - 1;

// significand * 2^exponent
struct Split {
  std::uint32_t significand;
  int exponent;
};

// A positive finite float32, with a significand of exactly 24 bits.
FP8KIT_INLINE Split split(std::uint32_t bits) {
  const int field = int(bits >> Float32::fraction_bits);
  if (field > 0) return {bits % Float32::implicit_bit + Float32::implicit_bit, field - 150};
  int exponent = -149;
  for (; bits < Float32::implicit_bit; bits <<= 1) --exponent;
  return {bits, exponent};
}

// The float32 nearest to significand * 2^exponent, for a significand of 47 or 48 bits.
FP8KIT_INLINE std::uint32_t join(std::uint64_t significand, int exponent) {
  // Keep 24 bits, or fewer where the last would be worth less than 2^-149.
  const int cut = greater(23 + int(significand >> 47), -149 - exponent);
  if (cut > 48) return 0;
  const std::uint64_t below_half = (std::uint64_t(1) << (cut - 1)) - 1;
  const std::uint64_t kept = (significand + below_half + (significand >> cut & 1)) >> cut;
  // The leading bit of `kept` adds one to the exponent's field, as does a carry out of it.
  const std::uint64_t bits = (std::uint64_t(exponent + cut + 149) << Float32::fraction_bits) + kept;
  return std::uint32_t(lesser(bits, std::uint64_t(float32_max)));
}

// The product of two finite values.
FP8KIT_INLINE std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  const std::uint32_t sign = (a ^ b) & float32_sign;
  a &= Float32::magnitude_mask, b &= Float32::magnitude_mask;
#ifdef FP8KIT_PTX
  return sign | lesser(ptx::multiply(a, b), float32_max);
#else
  if (a == 0 || b == 0) return sign;
  const Split x = split(a), y = split(b);
  return sign | join(std::uint64_t(x.significand) * y.significand, x.exponent + y.exponent);
#endif
}

// The product of any two values. Every NaN is the positive quiet one.
FP8KIT_INLINE std::uint32_t multiply_any(std::uint32_t a, std::uint32_t b) {
  const std::uint32_t x = a & Float32::magnitude_mask, y = b & Float32::magnitude_mask;
  if (greater(x, y) < Float32::infinity) return multiply(a, b);
  if (greater(x, y) > Float32::infinity || lesser(x, y) == 0) return Float32::quiet_nan;
  return ((a ^ b) & float32_sign) | Float32::infinity;
}

// The quotient of two finite values, of which the second has no sign. Divided by zero, zero stays
// as it is and all else overflows.
FP8KIT_INLINE std::uint32_t divide(std::uint32_t a, std::uint32_t b) {
  const std::uint32_t sign = a & float32_sign;
  a &= Float32::magnitude_mask;
#ifdef FP8KIT_PTX
  const std::uint32_t quotient = lesser(ptx::divide(a, b), float32_max);
  return a == 0 ? sign : sign | quotient;
#else
  if (a == 0) return sign;
  if (b == 0) return sign | float32_max;
  const Split x = split(a), y = split(b);
  // This quotient has 39 or 40 bits. A remainder sets a bit below them, to tell it from a tie.
  const std::uint64_t dividend = std::uint64_t(x.significand) << 39;
  const std::uint64_t quotient = dividend / y.significand << 8 | (dividend % y.significand != 0);
  return sign | join(quotient, x.exponent - y.exponent - 47);
#endif
}

}  // namespace fp8kit::detail
