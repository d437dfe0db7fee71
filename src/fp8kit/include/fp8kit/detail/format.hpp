// A format and a cast, as plain data.
#pragma once

#include "lanes.hpp"

namespace fp8kit::detail {

enum class Nan : std::int32_t { none, ieee, all_ones, negative_zero };

enum class Rounding : std::int32_t {
  nearest_even,
  nearest_away,
  toward_zero,
  toward_positive,
  toward_negative,
  stochastic,
  to_odd,
};

// The last is only for an unsigned format without Inf: elsewhere it equals one of the first two.
enum class Overflow : std::int32_t { nonfinite, saturate, propagate, infinity };

// The fields of the Python class `Format`, which is where they are validated.
struct Format {
  std::int32_t exponent_bits;
  std::int32_t mantissa_bits;
  std::int32_t bias;
  Nan nan;
  bool is_signed;
  bool infinity;
  bool zero;
  bool subnormals = true;

  FP8KIT_INLINE constexpr bool operator==(const Format& other) const {
    return exponent_bits == other.exponent_bits && mantissa_bits == other.mantissa_bits &&
           bias == other.bias && nan == other.nan && is_signed == other.is_signed &&
           infinity == other.infinity && zero == other.zero && subnormals == other.subnormals;
  }

  FP8KIT_INLINE constexpr std::int64_t magnitudes() const {
    return std::int64_t(1) << (exponent_bits + mantissa_bits);
  }
  FP8KIT_INLINE constexpr std::int64_t sign_code() const { return is_signed ? magnitudes() : 0; }
  FP8KIT_INLINE constexpr std::int64_t last_code() const { return sign_code() + magnitudes() - 1; }

  // The bytes that hold a code.
  FP8KIT_INLINE constexpr int code_size() const {
    return last_code() < 1 << 8 ? 1 : last_code() < 1 << 16 ? 2 : 4;
  }

  // The exponent of the smallest normal value.
  FP8KIT_INLINE constexpr int min_exponent() const { return zero ? 1 - bias : -bias; }

  // The code of the largest finite value. Inf, where there is one, comes next.
  FP8KIT_INLINE constexpr int max_code() const {
    if (nan == Nan::ieee) return int(magnitudes() - (1 << mantissa_bits) - 1);
    return int(magnitudes() - 1 - (nan == Nan::all_ones) - infinity);
  }

  // The code that a positive NaN is given: 0 where the format has no NaN.
  FP8KIT_INLINE constexpr int nan_code() const {
    if (nan == Nan::ieee) return max_code() + 1 + (1 << mantissa_bits) / 2;
    if (nan == Nan::all_ones) return int(magnitudes() - 1);
    return nan == Nan::negative_zero ? int(sign_code()) : 0;
  }
};

struct Cast {
  Format format;
  Rounding rounding;
  Overflow overflow;
  // Higher codes overflow. It is `format.max_code()` unless the result must fit another type too.
  std::int32_t max_code;
};

}  // namespace fp8kit::detail
