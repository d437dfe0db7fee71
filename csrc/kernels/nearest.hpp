// Rounding to a signed format in float32 arithmetic, with no codes.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// The format's nearest value, up to its largest.
class Nearest {
 public:
  FP8KIT_INLINE explicit Nearest(const Format& format)
      : max_(all(decode_float32(format.max_code(), format))),
        least_(all(std::uint32_t(format.min_exponent() + 127) << 23)),
        lift_(all(std::uint32_t(23 - format.mantissa_bits) << 23)) {}

  // Adding a large power of two, and taking it away again, rounds to that one's last place.
  FP8KIT_INLINE F32 of_magnitude(F32 magnitude) const {
    const U32 inside = lesser(as<U32>(magnitude), max_);
    const F32 large = as<F32>(greater(U32(inside & Float32::infinity), least_) + lift_);
    return as<F32>(inside) + large - large;
  }

  FP8KIT_INLINE bool clips(F32 magnitude) const { return any_above(as<U32>(magnitude), max_); }

  // `of_magnitude` in fewer steps, for a format far inside float32's range. Without `may_clip`, the
  // magnitude must be within the format's.
  template <bool may_clip>
  FP8KIT_INLINE F32 of_moderate(F32 magnitude) const {
    const U32 inside = may_clip ? lesser(as<U32>(magnitude), max_) : as<U32>(magnitude);
    const F32 power = as<F32>(greater(U32(inside & Float32::infinity), least_));
    const F32 lift = as<F32>(U32(lift_ + (127 << 23)));
    return multiply_add(power, -lift, multiply_add(power, lift, as<F32>(inside)));
  }

  FP8KIT_INLINE F32 operator()(F32 value) const {
    return as<F32>(as<U32>(of_magnitude(as<F32>(magnitude_of(value)))) | sign_of(value));
  }

 private:
  U32 max_, least_, lift_;
};

}  // namespace fp8kit::core::FP8KIT_ISA
