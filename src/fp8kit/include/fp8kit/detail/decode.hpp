// The float32 bits of a code.
#pragma once

#include "format.hpp"

namespace fp8kit::detail {

template <class V>
FP8KIT_INLINE V decode_lanes(V code, const Format& format) {
  using Word = std::uint32_t;
  const Word mantissa_bits = format.mantissa_bits;
  const Word max_code = format.max_code();
  const V magnitude = code & Word(format.magnitudes() - 1);

  // The value is significand * 2^(scale - 149), where 2^-149 is float32's smallest.
  const V exponent = greater(V(magnitude >> mantissa_bits), splat<V>(Word(format.zero)));
  V significand = magnitude - ((exponent - 1) << mantissa_bits);
  if (!format.subnormals) significand = significand >> mantissa_bits == 0 ? V{} : significand;
  const V scale = exponent + Word(149 - format.bias - format.mantissa_bits);

  V top{};  // the place of the leading bit
  if (mantissa_bits >= 16) top = significand >= 1 << 16 ? top + 16 : top;
  if (mantissa_bits >= 8) top = (significand >> top) >= 1 << 8 ? top + 8 : top;
  top = (significand >> top) >= 16 ? top + 4 : top;
  top = (significand >> top) >= 4 ? top + 2 : top;
  top = (significand >> top) >= 2 ? top + 1 : top;

  // Move the leading bit up to the implicit one, or as far as float32's subnormals allow.
  const V shift = lesser(V(23 - top), scale);
  V bits = significand == 0 ? V{} : (significand << shift) + ((scale - shift) << 23);

  const V nan = splat<V>(Float32::quiet_nan);
  bits = magnitude > max_code ? nan : bits;
  if (format.infinity) bits = magnitude == max_code + 1 ? splat<V>(Float32::infinity) : bits;
  if (format.nan == Nan::negative_zero) {
    bits = code == Word(format.sign_code()) ? nan : bits;
    if (!format.subnormals) code = bits == 0 ? V{} : code;  // there is no -0
  }
  return (code & Word(format.sign_code())) != 0 ? bits | 0x80000000u : bits;
}

// The bits of the float32 that a code stands for. NaN is quiet, and has the code's sign bit.
FP8KIT_INLINE std::uint32_t decode_float32(std::uint8_t code, const Format& format) {
  return decode_lanes<std::uint32_t>(code, format);
}

}  // namespace fp8kit::detail
