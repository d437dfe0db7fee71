// The value type that holds two elements in each byte.
#pragma once

#include "basic_fp8.hpp"

namespace fp8kit {

// N values of an `fp8_format` of at most 4 bits, laid out as under Python's `packed=True`. It
// converts as `basic_fp8<Format, N>` does.
template <class Format, std::size_t N>
class alignas(detail::alignment_of(N / 2)) packed_fp4 {
  static_assert(N > 0 && N % 2 == 0, "packed_fp4 holds an even number of values");
  static_assert(detail::require_consistent<Format>());
  static_assert(detail::fields_of<Format>().last_code() < 16,
                "packed_fp4 needs a format of at most 4 bits");

  using Unpacked = basic_fp8<Format, N>;
  template <bool condition>
  using If = std::enable_if_t<condition, int>;

 public:
  using format_type = Format;
  static constexpr std::size_t size = N;
  static constexpr rounding default_rounding = Unpacked::default_rounding;

  packed_fp4() = default;

  template <class Values, class Mode = rounding,
            If<detail::holds_numbers<Values, N> && detail::is_mode<Mode>> = 0>
  FP8KIT_INLINE explicit packed_fp4(Values values, Mode mode = default_rounding,
                                    saturation overflow = saturation::finite) {
    typename detail::Pack<Values>::Element numbers[N];
    detail::copy_bytes(numbers, values);
    detail::encode_numbers<Format, 4>(numbers, mode, overflow, bytes);
  }

  template <class Number, class Mode = rounding,
            If<detail::is_number<Number> && detail::is_mode<Mode>> = 0>
  FP8KIT_INLINE explicit packed_fp4(const Number (&numbers)[N], Mode mode = default_rounding,
                                    saturation overflow = saturation::finite) {
    detail::encode_numbers<Format, 4>(numbers, mode, overflow, bytes);
  }

  template <class Number, class Mode = rounding,
            If<N == 2 && detail::is_number<Number> && detail::is_mode<Mode>> = 0>
  FP8KIT_INLINE explicit packed_fp4(Number first, Number second, Mode mode = default_rounding,
                                    saturation overflow = saturation::finite) {
    const Number numbers[] = {first, second};
    detail::encode_numbers<Format, 4>(numbers, mode, overflow, bytes);
  }

  template <class Number, class... Rest, If<detail::is_long_list<N, Number, Rest...>> = 0>
  FP8KIT_INLINE explicit packed_fp4(Number first, Rest... rest) {
    const Number numbers[] = {first, rest...};
    detail::encode_numbers<Format, 4>(numbers, default_rounding, saturation::finite, bytes);
  }

  // The same codes, from and to a byte each.
  FP8KIT_INLINE constexpr explicit packed_fp4(const Unpacked& unpacked) : bytes{} {
    for (std::size_t at = 0; at < N; ++at) detail::store_code<4>(bytes, at, unpacked.vals[at]);
  }

  FP8KIT_INLINE constexpr Unpacked unpack() const {
    Unpacked unpacked{};
    for (std::size_t at = 0; at < N; ++at) unpacked.vals[at] = code(at);
    return unpacked;
  }

  // The values that have these N codes.
  template <class... Codes, If<sizeof...(Codes) == N && (std::is_integral_v<Codes> && ...)> = 0>
  FP8KIT_INLINE static constexpr packed_fp4 from_codes(Codes... codes) {
    return packed_fp4(Unpacked::from_codes(codes...));
  }

  FP8KIT_INLINE constexpr std::uint8_t code(std::size_t at) const {
    return detail::load_code<4>(bytes, at);
  }

  template <class Values, If<detail::holds_numbers<Values, N>> = 0>
  FP8KIT_INLINE explicit operator Values() const {
    return detail::decode_numbers<Format, 4, Values>(bytes);
  }

  // Element 2i is in the low four bits of byte i, and element 2i + 1 in the high four.
  std::uint8_t bytes[N / 2];
};

}  // namespace fp8kit
