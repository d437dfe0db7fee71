// The value type.
#pragma once

#include "codes.hpp"
#include "fp8_format.hpp"

namespace fp8kit {

// N values of an `fp8_format`, in a byte each. It converts, and has no arithmetic.
//
// A conversion to it rounds once. `Mode` is `rounding`, `stochastic_seed` or `stochastic_at`. NaN
// gives NaN, or code 0 in a format without one.
template <class Format, std::size_t N = 1>
class alignas(detail::alignment_of(N)) basic_fp8 {
  static_assert(N > 0, "basic_fp8 holds at least one value");
  static_assert(detail::require_consistent<Format>());

  template <bool condition>
  using If = std::enable_if_t<condition, int>;

 public:
  using format_type = Format;
  static constexpr std::size_t size = N;

  // A format without zero holds scales, which round up so that the scaled values still fit.
  static constexpr rounding default_rounding = Format::zero ? rounding::to_even : rounding::upward;

  basic_fp8() = default;

  // From a number, or from N of them in a std::array, a sycl::marray or one of CUDA's vectors.
  template <class Values, class Mode = rounding,
            If<detail::holds_numbers<Values, N> && detail::is_mode<Mode>> = 0>
  FP8KIT_INLINE explicit basic_fp8(Values values, Mode mode = default_rounding,
                                   saturation overflow = saturation::finite) {
    typename detail::Pack<Values>::Element numbers[N];
    detail::copy_bytes(numbers, values);
    detail::encode_numbers<Format, 8>(numbers, mode, overflow, vals);
  }

  template <class Number, class Mode = rounding,
            If<detail::is_number<Number> && detail::is_mode<Mode>> = 0>
  FP8KIT_INLINE explicit basic_fp8(const Number (&numbers)[N], Mode mode = default_rounding,
                                   saturation overflow = saturation::finite) {
    detail::encode_numbers<Format, 8>(numbers, mode, overflow, vals);
  }

  template <class Number, class Mode = rounding,
            If<N == 2 && detail::is_number<Number> && detail::is_mode<Mode>> = 0>
  FP8KIT_INLINE explicit basic_fp8(Number first, Number second, Mode mode = default_rounding,
                                   saturation overflow = saturation::finite) {
    const Number numbers[] = {first, second};
    detail::encode_numbers<Format, 8>(numbers, mode, overflow, vals);
  }

  template <class Number, class... Rest, If<detail::is_long_list<N, Number, Rest...>> = 0>
  FP8KIT_INLINE explicit basic_fp8(Number first, Rest... rest) {
    const Number numbers[] = {first, rest...};
    detail::encode_numbers<Format, 8>(numbers, default_rounding, saturation::finite, vals);
  }

  template <class Number, If<N == 1 && detail::is_number<Number>> = 0>
  FP8KIT_INLINE basic_fp8& operator=(Number number) {
    return *this = basic_fp8(number);
  }

  // The values that have these N codes.
  template <class... Codes, If<sizeof...(Codes) == N && (std::is_integral_v<Codes> && ...)> = 0>
  FP8KIT_INLINE static constexpr basic_fp8 from_codes(Codes... codes) {
    return basic_fp8(Raw{}, std::uint8_t(codes)...);
  }

  FP8KIT_INLINE constexpr std::uint8_t code(std::size_t at) const { return vals[at]; }

  // A float is exact where it holds the value, and otherwise rounded to nearest even. An integer is
  // truncated and then clamped, and NaN gives 0. A bool is false for the zeros alone.
  template <class Values, If<detail::holds_numbers<Values, N>> = 0>
  FP8KIT_INLINE explicit operator Values() const {
    return detail::decode_numbers<Format, 8, Values>(vals);
  }

  // The codes. A format narrower than 8 bits takes the low ones, and the rest are ignored.
  std::uint8_t vals[N];

 private:
  struct Raw {};

  template <class... Codes>
  FP8KIT_INLINE constexpr basic_fp8(Raw, Codes... codes) : vals{codes...} {}
};

}  // namespace fp8kit
