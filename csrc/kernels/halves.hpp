// Decoding by the CPU's float16 conversion, which gets subnormals right at no cost.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_VECTOR_BYTES
// A code's fields are moved to their places in a float16. That is its value divided by `gain`,
// unless the code is NaN or Inf.
class Halves {
 public:
  static constexpr Count step = 2 * lanes;

  // Finite codes must stay below float16's top exponent, and `gain` must not be below 1.
  FP8KIT_INLINE static bool takes(const Format& format) {
    return format.sign_code() == 128 && format.subnormals && format.exponent_bits <= 5 &&
           format.max_code() >> format.mantissa_bits < 31 && format.bias <= 15 &&
           format.bias > -100;
  }

  FP8KIT_INLINE explicit Halves(const Format& format)
      : gain(as<F32>(all(std::uint32_t(127 + 15 - format.bias) << 23))),
        shift_(splat<U16>(std::uint16_t(1 << (10 - format.mantissa_bits)))),
        mask_(shift_ * 127 | 0x8000) {}

  template <class Use>
  FP8KIT_INLINE void operator()(const char* from, Use use) const {
    const U16 words = load_int8(from) * shift_ & mask_;
    use(0, widen_first_halves(words));
    use(lanes, widen_last_halves(words));
  }

  F32 gain;

 private:
  U16 shift_, mask_;
};
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
