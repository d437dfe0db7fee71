// One block of MX or NVFP4, with the bytes of Python's `quantize` and `dequantize`.
#pragma once

#include "aliases.hpp"
#include "arithmetic.hpp"

namespace fp8kit {

// How an MX block's scale follows from its largest magnitude.
enum class scale_rule {
  ceil,   // the least power of two that clips nothing
  floor,  // the rule of OCP MX 1.0, which can clip
};

// Each value is its element times the scale. `Elements` is a type such as `fp8_e4m3_x<32>`.
template <class Elements>
struct mx_block {
  Elements elements;
  fp8_e8m0 scale;
};

// Each value is its element times the product of this scale and the tensor's.
struct nvfp4_block {
  fp4_e2m1_x<16> elements;
  fp8_e4m3 scale;
};

namespace detail {

// The type of number in a pointer or a C array that is given as a block of N.
template <class Values, std::size_t N>
struct BlockOf {
  using Given = std::remove_reference_t<Values>;
  using Number = std::remove_cv_t<std::remove_pointer_t<std::decay_t<Values>>>;
  static_assert(std::is_pointer_v<std::decay_t<Values>> && fits_float32<Number>,
                "a block is a pointer to, or a C array of, floats or 16-bit floats");
  static_assert(std::extent_v<Given> == 0 || std::extent_v<Given> >= N,
                "the array is shorter than the block");
};

// A block's values as the bits of float32, and their largest magnitude. NaN counts as the largest.
template <std::size_t N>
struct Loaded {
  template <class Values>
  FP8KIT_INLINE explicit Loaded(const Values& values) {
    const typename BlockOf<const Values&, N>::Number* const numbers = values;
    FP8KIT_UNROLL
    for (std::size_t at = 0; at < N; ++at) {
      bits[at] = float32_bits(numbers[at]);
      amax = greater(amax, bits[at] & Float32::magnitude_mask);
    }
  }

  std::uint32_t bits[N];
  std::uint32_t amax = 0;
};

template <class T>
FP8KIT_INLINE std::uint32_t value_bits(std::uint8_t code) {
  constexpr Format format = fields_of<typename T::format_type>();
  return decode_float32(std::uint8_t(code & format.last_code()), format);
}

template <class T>
FP8KIT_INLINE std::uint32_t max_bits() {
  return value_bits<T>(std::uint8_t(fields_of<typename T::format_type>().max_code()));
}

// The exponent of an MX block's scale, from its finite largest magnitude.
template <class Elements>
FP8KIT_INLINE int mx_exponent(std::uint32_t amax, scale_rule rule) {
  if (amax == 0) return 0;
  const Split largest = split(amax), max = split(max_bits<Elements>());
  const bool goes_up = rule == scale_rule::ceil && largest.significand > max.significand;
  return lesser(greater(largest.exponent - max.exponent + goes_up, -127), 127);
}

// The code of an NVFP4 block's scale, from its finite largest magnitude.
FP8KIT_INLINE std::uint8_t nvfp4_scale_code(std::uint32_t amax, std::uint32_t tensor_scale) {
  constexpr std::uint8_t one = 0x38, least_normal = 0x08;
  if (amax == 0) return one;
  const std::uint32_t wanted = divide(amax, multiply(max_bits<fp4_e2m1>(), tensor_scale));
  return greater(fp8_e4m3(FloatBits{wanted}).vals[0], least_normal);
}

// A block that holds NaN or Inf has a NaN scale and codes of 0. It advances a seed like any other.
template <class Block, class Mode>
FP8KIT_INLINE Block nan_block(Mode mode) {
  using Scale = decltype(Block::scale);
  draw(mode);
  return {{}, Scale::from_codes(fields_of<typename Scale::format_type>().nan_code())};
}

// A product in the output's type. One that is finite stays so.
template <class Number>
FP8KIT_INLINE void store_product(Number& number, std::uint32_t bits) {
  if constexpr (is_16_bits<Number>) {
    using Target = std::conditional_t<is_float16<Number>::value, Float16, Bfloat16>;
    const std::uint16_t narrow = narrow_bits<Target>(bits);
    const bool overflows = (narrow & Target::magnitude_mask) == Target::infinity &&
                           (bits & Float32::magnitude_mask) < Float32::infinity;
    copy_bytes(number, std::uint16_t(narrow - overflows));
  } else {
    copy_bytes(number, bits);
  }
}

template <class Elements, class Values>
FP8KIT_INLINE void store_products(const Elements& elements, std::uint32_t scale, Values&& values) {
  typename BlockOf<Values, Elements::size>::Number* const numbers = values;
  FP8KIT_UNROLL
  for (std::size_t at = 0; at < Elements::size; ++at)
    store_product(numbers[at], multiply_any(value_bits<Elements>(elements.code(at)), scale));
}

}  // namespace detail

// Quantizes the first `Elements::size` of `values`. `mode` says how the elements are rounded.
template <class Elements, class Values, class Mode = rounding>
FP8KIT_INLINE_IF_OPTIMIZED mx_block<Elements> quantize_mx(const Values& values,
                                                          scale_rule rule = scale_rule::ceil,
                                                          Mode mode = rounding::to_even) {
  const detail::Loaded<Elements::size> block(values);
  if (block.amax >= detail::Float32::infinity) return detail::nan_block<mx_block<Elements>>(mode);
  const int exponent = detail::mx_exponent<Elements>(block.amax, rule);
  // The reciprocal of a scale is a scale too, so these products are the true quotients.
  const std::uint32_t reciprocal = detail::value_bits<fp8_e8m0>(std::uint8_t(127 - exponent));
  detail::FloatBits quotients[Elements::size];
  FP8KIT_UNROLL
  for (std::size_t at = 0; at < Elements::size; ++at)
    quotients[at] = {detail::multiply(block.bits[at], reciprocal)};
  return {Elements(quotients, mode), fp8_e8m0::from_codes(127 + exponent)};
}

// Quantizes the first 16 of `values`. A tensor scale that is not positive and finite gives the
// block a NaN scale.
template <class Values, class Mode = rounding>
FP8KIT_INLINE_IF_OPTIMIZED nvfp4_block quantize_nvfp4(const Values& values, float tensor_scale,
                                                      Mode mode = rounding::to_even) {
  const detail::Loaded<16> block(values);
  const std::uint32_t whole = detail::float32_bits(tensor_scale);
  if (block.amax >= detail::Float32::infinity || whole == 0 || whole >= detail::Float32::infinity)
    return detail::nan_block<nvfp4_block>(mode);
  const std::uint8_t code = detail::nvfp4_scale_code(block.amax, whole);
  const std::uint32_t scale = detail::multiply(detail::value_bits<fp8_e4m3>(code), whole);
  detail::FloatBits quotients[16];
  FP8KIT_UNROLL
  for (std::size_t at = 0; at < 16; ++at) quotients[at] = {detail::divide(block.bits[at], scale)};
  return {fp4_e2m1_x<16>(quotients, mode), fp8_e4m3::from_codes(code)};
}

// The tensor scale that Python chooses for an array with this largest magnitude, or NaN if that is
// not finite.
FP8KIT_INLINE float nvfp4_tensor_scale(float amax) {
  using detail::Float32;
  const std::uint32_t bits = detail::float32_bits(amax) & Float32::magnitude_mask;
  if (bits == 0) return 1;
  if (bits >= Float32::infinity) return detail::from_bytes<float>(+Float32::quiet_nan);
  const std::uint32_t scale = detail::divide(bits, detail::float32_bits(6.0f * 448));
  return detail::from_bytes<float>(detail::greater(scale, Float32::implicit_bit));
}

// These two write the block's values to the start of `values`.
template <class Elements, class Values>
FP8KIT_INLINE_IF_OPTIMIZED void dequantize_mx(const mx_block<Elements>& block, Values&& values) {
  detail::store_products(block.elements, detail::value_bits<fp8_e8m0>(block.scale.vals[0]), values);
}

template <class Values>
FP8KIT_INLINE_IF_OPTIMIZED void dequantize_nvfp4(const nvfp4_block& block, float tensor_scale,
                                                 Values&& values) {
  const std::uint32_t scale = detail::multiply_any(
      detail::value_bits<fp8_e4m3>(block.scale.vals[0]), detail::float32_bits(tensor_scale));
  detail::store_products(block.elements, scale, values);
}

}  // namespace fp8kit
