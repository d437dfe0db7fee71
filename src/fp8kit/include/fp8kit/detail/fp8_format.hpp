// A format as a type.
#pragma once

#include <type_traits>

#include "format.hpp"

namespace fp8kit {

enum class nan_encoding {
  none = int(detail::Nan::none),
  ieee = int(detail::Nan::ieee),                    // the top exponent is reserved
  all_ones = int(detail::Nan::all_ones),            // the highest magnitude
  negative_zero = int(detail::Nan::negative_zero),  // the sign bit alone, so there is no -0
};

// The fields of the Python class `Format`, with the same defaults.
template <int ExponentBits, int MantissaBits, nan_encoding Nan = nan_encoding::ieee,
          int Bias = (1 << ExponentBits) / 2 - 1 + (Nan == nan_encoding::negative_zero),
          bool Infinity = Nan == nan_encoding::ieee, bool Signed = true, bool Zero = true,
          bool Subnormals = true>
struct fp8_format {
  static constexpr int exponent_bits = ExponentBits;
  static constexpr int mantissa_bits = MantissaBits;
  static constexpr nan_encoding nan = Nan;
  static constexpr int bias = Bias;
  static constexpr bool infinity = Infinity;
  static constexpr bool is_signed = Signed;
  static constexpr bool zero = Zero;
  static constexpr bool subnormals = Subnormals || MantissaBits == 0;
};

namespace detail {

// The formats that some device converts to.
template <class F>
constexpr bool is_e4m3fn = std::is_same_v<F, fp8_format<4, 3, nan_encoding::all_ones>>;
template <class F>
constexpr bool is_e5m2 = std::is_same_v<F, fp8_format<5, 2>>;
template <class F>
constexpr bool is_e2m3fn = std::is_same_v<F, fp8_format<2, 3, nan_encoding::none>>;
template <class F>
constexpr bool is_e3m2fn = std::is_same_v<F, fp8_format<3, 2, nan_encoding::none>>;
template <class F>
constexpr bool is_e2m1fn = std::is_same_v<F, fp8_format<2, 1, nan_encoding::none>>;

// A function, because CUDA's device code cannot refer to a constant of class type.
template <class F>
FP8KIT_INLINE constexpr Format fields_of() {
  return {F::exponent_bits, F::mantissa_bits, F::bias, Nan(F::nan),
          F::is_signed,     F::infinity,      F::zero, F::subnormals};
}

// Compiles for the formats of at most 8 bits that Python's `Format` accepts.
template <class F>
constexpr bool require_consistent() {
  constexpr Format format = fields_of<F>();
  static_assert(format.exponent_bits >= 1 && format.mantissa_bits >= 0,
                "a format needs ExponentBits >= 1 and MantissaBits >= 0");
  static_assert(format.is_signed + format.exponent_bits + format.mantissa_bits <= 8,
                "a format has at most 8 bits");
  static_assert(format.nan != Nan::ieee || (format.infinity && format.mantissa_bits > 0),
                "nan_encoding::ieee needs infinity, and a mantissa bit to tell it from NaN");
  static_assert(!format.infinity || format.nan != Nan::none, "a format with infinity needs a NaN");
  static_assert(format.is_signed || format.nan == Nan::all_ones || format.nan == Nan::ieee,
                "an unsigned format needs nan_encoding::all_ones or nan_encoding::ieee");
  static_assert(format.zero || (!format.is_signed && format.mantissa_bits == 0),
                "Zero = false needs an unsigned format with no mantissa bits");
  static_assert(
      format.max_code() >= (format.subnormals ? int(format.zero) : 1 << format.mantissa_bits),
      "this format has no positive finite value");
  static_assert(format.min_exponent() - format.mantissa_bits >= -149 &&
                    (format.max_code() >> format.mantissa_bits) - format.bias <= 127,
                "every value must be exact in float32; change the bias");
  return true;
}

}  // namespace detail
}  // namespace fp8kit
