// Between N numbers and the bytes of their codes. Each code takes `width` bits, which is 8 or 4.
#pragma once

#include "inlining.hpp"
#include "modes.hpp"
#include "numbers.hpp"
#include "ptx.hpp"
#include "spirv.hpp"

namespace fp8kit::detail {

// The largest power of two that divides the size, up to the 16 bytes that a GPU moves at once.
constexpr std::size_t alignment_of(std::size_t size) { return size % 16 ? size & (0 - size) : 16; }

// Whether the arguments are the N numbers of a list longer than a pair, all of one type.
template <std::size_t N, class Number, class... Rest>
constexpr bool is_long_list = N > 2 && 1 + sizeof...(Rest) == N&& is_number<Number> &&
                              (std::is_same_v<Number, Rest> && ...);

template <int width>
FP8KIT_INLINE constexpr std::uint8_t load_code(const std::uint8_t* bytes, std::size_t at) {
  return width == 8 ? bytes[at] : std::uint8_t(bytes[at / 2] >> at % 2 * 4 & 15);
}

// Codes must be stored in order, since an even one clears the rest of its byte.
template <int width>
FP8KIT_INLINE constexpr void store_code(std::uint8_t* bytes, std::size_t at, std::uint8_t code) {
  if constexpr (width == 8)
    bytes[at] = code;
  else
    bytes[at / 2] = std::uint8_t(at % 2 ? bytes[at / 2] | code << 4 : code & 15);
}

// Converts all the numbers with CUDA's instruction, or returns false if it would get any wrong.
template <class F, int width, class Number, std::size_t N>
FP8KIT_INLINE bool encode_in_pairs([[maybe_unused]] const Number (&numbers)[N],
                                   [[maybe_unused]] const Cast& cast,
                                   [[maybe_unused]] std::uint8_t* bytes) {
#ifdef FP8KIT_PTX
  if constexpr (ptx::converts_to<F> && fits_float32<Number>) {
    // The instruction always saturates. So does every mode, in a format without NaN.
    const bool saturates = cast.overflow == Overflow::saturate || cast.format.nan == Nan::none;
    const std::uint32_t limit =
        saturates ? Float32::infinity : decode_float32(std::uint8_t(cast.max_code), cast.format);
    bool agrees = cast.rounding == Rounding::nearest_even;
    FP8KIT_UNROLL
    for (std::size_t at = 0; at < N; ++at)
      agrees &= (float32_bits(numbers[at]) & Float32::magnitude_mask) <= limit;
    if (agrees) {
      constexpr int half = is_e2m1fn<F> ? 4 : 8;
      FP8KIT_UNROLL
      for (std::size_t at = 0; at < N; at += 2) {
        const bool has_next = at + 1 < N;
        const std::uint32_t pair =
            ptx::convert_pair<F>(float32_bits(numbers[at]), float32_bits(numbers[at + has_next]));
        if constexpr (width == 4) {
          bytes[at / 2] = std::uint8_t(pair);
        } else {
          bytes[at] = std::uint8_t(pair % (1 << half));
          if (has_next) bytes[at + 1] = std::uint8_t(pair >> half);
        }
      }
    }
    return agrees;
  } else
#endif
  {
    return false;
  }
}

template <class F, int width, class Number, std::size_t N, class Mode>
FP8KIT_INLINE_IF_OPTIMIZED void encode_numbers(const Number (&numbers)[N], Mode mode,
                                               saturation overflow, std::uint8_t* bytes) {
  constexpr Format format = fields_of<F>();
  const Draw drawn = draw(mode);
  const Cast cast = {format, drawn.rounding, Overflow(overflow), format.max_code()};
  if (encode_in_pairs<F, width>(numbers, cast, bytes)) return;
  FP8KIT_UNROLL
  for (std::size_t at = 0; at < N; ++at) {
    std::uint8_t code;
    if (!encode_in_spirv<F>(numbers[at], cast, code))
      code = encode_number(numbers[at], cast, drawn.bits(at));
    store_code<width>(bytes, at, code);
  }
}

template <class F, int width, class Values>
FP8KIT_INLINE_IF_OPTIMIZED Values decode_numbers(const std::uint8_t* bytes) {
  using Number = typename Pack<Values>::Element;
  Number numbers[Pack<Values>::size];
  FP8KIT_UNROLL
  for (std::size_t at = 0; at < Pack<Values>::size; ++at)
    numbers[at] = decode_number<Number>(load_code<width>(bytes, at), fields_of<F>());
  return from_bytes<Values>(numbers);
}

}  // namespace fp8kit::detail
