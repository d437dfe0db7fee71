// The value type.
#pragma once

#include "fp8_format.hpp"
#include "hardware.hpp"
#include "modes.hpp"
#include "numbers.hpp"

// Inlining lets an optimizer drop the modes that a call does not use. Without one, every call
// would carry them all.
#if defined(__OPTIMIZE__) || defined(__CUDA_ARCH__)
#define FP8KIT_INLINE_IF_OPTIMIZED FP8KIT_INLINE
#else
#define FP8KIT_INLINE_IF_OPTIMIZED FP8KIT_DEVICE inline
#endif

namespace fp8kit {

// One value, or a pair, of an `fp8_format`. It converts, and has no arithmetic.
//
// A conversion to it rounds once. `Mode` is `rounding`, `stochastic_seed` or `stochastic_at`. NaN
// gives NaN, or code 0 in a format without one.
template <class Format, std::size_t N = 1>
class alignas(N == 2 ? 2 : 1) basic_fp8 {
  static_assert(N == 1 || N == 2, "basic_fp8 holds one value or two");
  static_assert(detail::require_consistent<Format>());

  template <bool condition>
  using If = std::enable_if_t<condition, int>;

 public:
  using format_type = Format;

  // A format without zero holds scales, which round up so that the scaled values still fit.
  static constexpr rounding default_rounding = Format::zero ? rounding::to_even : rounding::upward;

  basic_fp8() = default;

  // From a number, or from N of them in a std::array, a sycl::marray or one of CUDA's pairs.
  template <class Values, class Mode = rounding,
            If<detail::holds_numbers<Values, N> && detail::is_mode<Mode>> = 0>
  FP8KIT_INLINE explicit basic_fp8(Values values, Mode mode = default_rounding,
                                   saturation overflow = saturation::finite) {
    typename detail::Pack<Values>::Element numbers[N];
    detail::copy_bytes(numbers, values);
    encode(numbers, mode, overflow);
  }

  template <class Number, class Mode = rounding,
            If<detail::is_number<Number> && detail::is_mode<Mode>> = 0>
  FP8KIT_INLINE explicit basic_fp8(const Number (&numbers)[N], Mode mode = default_rounding,
                                   saturation overflow = saturation::finite) {
    encode(numbers, mode, overflow);
  }

  template <class Number, class Mode = rounding,
            If<N == 2 && detail::is_number<Number> && detail::is_mode<Mode>> = 0>
  FP8KIT_INLINE explicit basic_fp8(Number first, Number second, Mode mode = default_rounding,
                                   saturation overflow = saturation::finite) {
    const Number numbers[] = {first, second};
    encode(numbers, mode, overflow);
  }

  template <class Number, If<N == 1 && detail::is_number<Number>> = 0>
  FP8KIT_INLINE basic_fp8& operator=(Number number) {
    return *this = basic_fp8(number);
  }

  // The value, or the pair, that has these codes.
  template <class... Codes, If<sizeof...(Codes) == N && (std::is_integral_v<Codes> && ...)> = 0>
  FP8KIT_INLINE static constexpr basic_fp8 from_codes(Codes... codes) {
    return basic_fp8(Raw{}, std::uint8_t(codes)...);
  }

  // A float is exact where it holds the value, and otherwise rounded to nearest even. An integer is
  // truncated and then clamped, and NaN gives 0. A bool is false for the zeros alone.
  template <class Values, If<detail::holds_numbers<Values, N>> = 0>
  FP8KIT_INLINE_IF_OPTIMIZED explicit operator Values() const {
    using Number = typename detail::Pack<Values>::Element;
    Number numbers[N];
    for (std::size_t at = 0; at < N; ++at)
      numbers[at] = detail::decode_number<Number>(vals[at], detail::fields_of<Format>());
    return detail::from_bytes<Values>(numbers);
  }

  // The codes. A format narrower than 8 bits takes the low ones, and the rest are ignored.
  std::uint8_t vals[N];

 private:
  struct Raw {};

  template <class... Codes>
  FP8KIT_INLINE constexpr basic_fp8(Raw, Codes... codes) : vals{codes...} {}

  template <class Number, class Mode>
  FP8KIT_INLINE_IF_OPTIMIZED void encode(const Number (&numbers)[N], Mode mode,
                                         saturation overflow) {
    constexpr detail::Format format = detail::fields_of<Format>();
    const detail::Draw draw = detail::draw(mode);
    const detail::Cast cast = {format, draw.rounding, detail::Overflow(overflow),
                               format.max_code()};
    for (std::size_t at = 0; at < N; ++at)
      if (!detail::encode_in_hardware<Format>(numbers[at], cast, vals[at]))
        vals[at] = detail::encode_number(numbers[at], cast, draw.bits(at));
  }
};

}  // namespace fp8kit
