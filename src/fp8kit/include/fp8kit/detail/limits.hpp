// std::numeric_limits of a single value.
#pragma once

#include <limits>

#include "basic_fp8.hpp"

namespace fp8kit::detail {

// The code of 2^exponent, kept within the format's positive finite values.
FP8KIT_INLINE constexpr int power_code(const Format& format, int exponent) {
  const int above_normal = exponent - format.min_exponent();
  const int bit = above_normal + format.mantissa_bits;
  if (above_normal < 0 && !format.subnormals) return 1 << format.mantissa_bits;
  if (bit < 0) return format.zero;
  const int code =
      above_normal < 0 ? 1 << bit : (above_normal + format.zero) << format.mantissa_bits;
  return code < format.max_code() ? code : format.max_code();
}

// These three run at compile time only, so devices need no float64.
constexpr double power_of_two(int exponent) {
  double power = 1;
  for (; exponent > 0; --exponent) power *= 2;
  for (; exponent < 0; ++exponent) power /= 2;
  return power;
}

constexpr double max_value(const Format& format) {
  const int field = format.max_code() >> format.mantissa_bits;
  const int above_normal = field > format.zero ? field - format.zero : 0;
  const int significand = format.max_code() + !format.zero - (above_normal << format.mantissa_bits);
  return significand * power_of_two(format.min_exponent() + above_normal - format.mantissa_bits);
}

constexpr int floor_log(double value, int base) {
  int exponent = 0;
  for (; value < 1; value *= base) --exponent;
  for (double power = base; power <= value; power *= base) ++exponent;
  return exponent;
}

template <class T>
class Limits {
  using Fields = typename T::format_type;

  FP8KIT_INLINE static constexpr Format format() { return fields_of<Fields>(); }
  FP8KIT_INLINE static constexpr T power(int exponent) {
    return T::from_codes(power_code(format(), exponent));
  }

  static constexpr Format fields = fields_of<Fields>();
  static constexpr double largest = max_value(fields);
  static constexpr bool to_nearest = T::default_rounding == rounding::to_even;

 public:
  static constexpr bool is_specialized = true;
  static constexpr bool is_signed = Fields::is_signed;
  static constexpr bool is_integer = false;
  static constexpr bool is_exact = false;
  static constexpr bool is_iec559 = false;
  static constexpr bool is_bounded = true;
  static constexpr bool is_modulo = false;
  static constexpr bool traps = false;
  static constexpr bool tinyness_before = false;
  static constexpr bool has_infinity = Fields::infinity;
  static constexpr bool has_quiet_NaN = Fields::nan != nan_encoding::none;
  static constexpr bool has_signaling_NaN = false;
  static constexpr bool has_denorm_loss = false;
  static constexpr std::float_denorm_style has_denorm =
      Fields::mantissa_bits > 0 && Fields::subnormals ? std::denorm_present : std::denorm_absent;
  static constexpr std::float_round_style round_style =
      to_nearest ? std::round_to_nearest : std::round_toward_infinity;

  static constexpr int radix = 2;
  static constexpr int digits = Fields::mantissa_bits + 1;
  static constexpr int digits10 = floor_log(1 << (digits - 1), 10);
  static constexpr int max_digits10 = floor_log(1 << digits, 10) + 2;
  static constexpr int min_exponent = fields.min_exponent() + 1;
  static constexpr int min_exponent10 = -floor_log(power_of_two(1 - min_exponent), 10);
  static constexpr int max_exponent = floor_log(largest, 2) + 1;
  static constexpr int max_exponent10 = floor_log(largest, 10);

  FP8KIT_INLINE static constexpr T max() noexcept { return T::from_codes(format().max_code()); }
  FP8KIT_INLINE static constexpr T lowest() noexcept {
    return T::from_codes(is_signed ? format().sign_code() | format().max_code() : 0);
  }

  // Where an extreme bias puts one of these outside the format, it is the nearest positive value.
  FP8KIT_INLINE static constexpr T min() noexcept { return power(min_exponent - 1); }
  FP8KIT_INLINE static constexpr T denorm_min() noexcept { return power(min_exponent - digits); }
  FP8KIT_INLINE static constexpr T epsilon() noexcept { return power(1 - digits); }
  FP8KIT_INLINE static constexpr T round_error() noexcept { return power(to_nearest ? -1 : 0); }

  // Code 0, where the format has no such value.
  FP8KIT_INLINE static constexpr T infinity() noexcept {
    return T::from_codes(has_infinity ? format().max_code() + 1 : 0);
  }
  FP8KIT_INLINE static constexpr T quiet_NaN() noexcept {
    return T::from_codes(format().nan_code());
  }
  FP8KIT_INLINE static constexpr T signaling_NaN() noexcept { return T::from_codes(0); }
};

}  // namespace fp8kit::detail

template <class Format>
class std::numeric_limits<fp8kit::basic_fp8<Format, 1>>
    : public fp8kit::detail::Limits<fp8kit::basic_fp8<Format, 1>> {};
