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

  FP8KIT_INLINE F32 operator()(F32 value) const {
    return as<F32>(as<U32>(of_magnitude(as<F32>(magnitude_of(value)))) | sign_of(value));
  }

 private:
  U32 max_, least_, lift_;
};

}  // namespace fp8kit::core::FP8KIT_ISA
