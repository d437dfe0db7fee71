// The everyday cast, with a whole register of codes at a time: finite values to a signed format,
// to nearest or toward zero. It is twice as fast as the header's Encoder, and gives the same bytes.
//
// A float32's top half, with its last bit set if the rest is not zero, rounds as the whole does.
// That is shifted to fixed point, the code in the high byte and the fraction in the low one, and
// the two are then handled in byte lanes.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

class ByteRounder {
 public:
  FP8KIT_INLINE static bool takes(const Cast& cast) {
    const Format& format = cast.format;
    const RoundingRule rule = rule_of(cast.rounding);
    return rule.kind == Threshold::constant && rule.positive != Direction::outward &&
           format.is_signed && format.subnormals && format.code_size() == 1 &&
           format.mantissa_bits <= 5 &&  // the sticky bit needs a rounding bit above it
           base_exponent(format) >= 0 && cast.max_code == format.max_code() &&
           cast.max_code >= 1 << format.mantissa_bits;
  }

  FP8KIT_INLINE explicit ByteRounder(const Cast& cast) {
    const Format& format = cast.format;
    const RoundingRule rule = rule_of(cast.rounding);
    const bool inward = rule.positive == Direction::inward;
    // Where overflow is not the max, it is the next code: Inf or NaN.
    const bool spills = cast.overflow == Overflow::nonfinite && format.nan != Nan::none && !inward;
    const int ceiling = (cast.max_code + spills) << (7 - format.mantissa_bits);
    ceiling_ = words(ceiling + ((format.min_exponent() + 126) << 7));
    base_ = words(base_exponent(format) << 7);
    normal_shift_ = words(format.mantissa_bits + 1);
    tie_to_even_ = bytes(rule.ties_to_even);
    threshold_ = bytes(inward ? 255 : 127 + rule.ties_to_even);
    sign_code_ = bytes(format.sign_code());
    unsigned_code_ = bytes(format.nan == Nan::negative_zero ? 0 : 255);
  }

  FP8KIT_INLINE U16 round_to_odd(U32 first, U32 second) const {
    const Split<U16> parts = halves(first, second);
    return parts.kept | lesser(parts.dropped, unit_);
  }

  FP8KIT_INLINE bool are_finite(U16 first, U16 second) const {
    return !any_above(greater(U16(first & magnitude_mask_), U16(second & magnitude_mask_)), max_);
  }

  FP8KIT_INLINE U8 operator()(U16 first, U16 second) const {
    const Split<U8> parts = halves(fixed_point(first), fixed_point(second));
    const U8 threshold = threshold_ - (parts.kept & tie_to_even_);
    const U8 code = parts.dropped > threshold ? parts.kept + unit_byte_ : parts.kept;
    const U8 sign = lesser(U8(sign_bytes(first, second) & top_bit_), sign_code_);
    return code == unsigned_code_ ? code : code | sign;
  }

 private:
  // The biased exponent of a quarter of the smallest value.
  FP8KIT_INLINE static int base_exponent(const Format& format) {
    return format.min_exponent() - format.mantissa_bits - 2 + Float32::bias;
  }
  FP8KIT_INLINE static U16 words(int value) { return splat<U16>(std::uint16_t(value)); }

  // Each binade from half the smallest value up doubles the significand, until the normal range,
  // where the exponent counts on instead. Lower values give some fraction below one half.
  FP8KIT_INLINE U16 fixed_point(U16 bits) const {
    const U16 rebased = subtract_or_zero(lesser(U16(bits & magnitude_mask_), ceiling_), base_);
    const U16 shift = lesser(subtract_or_zero(rebased >> 7, unit_), normal_shift_);
    return shift_left(rebased - (shift << 7), shift);
  }

  U16 unit_ = words(1), magnitude_mask_ = words(0x7fff), max_ = words(0x7f7f);
  U16 ceiling_, base_, normal_shift_;
  U8 unit_byte_ = bytes(1), top_bit_ = bytes(0x80), tie_to_even_, threshold_, sign_code_,
     unsigned_code_;
};

}  // namespace fp8kit::core::FP8KIT_ISA
