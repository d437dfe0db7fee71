// SPIR-V's conversions, for the inputs where they give the same bytes as the integer code.
#pragma once

#include "fp8_format.hpp"
#include "numbers.hpp"

#if defined(FP8KIT_SPIRV_BUILTINS) && defined(__SYCL_DEVICE_ONLY__)
#define FP8KIT_HAS_SPIRV_BUILTINS
// The SPIR-V translator turns calls of these names into conversion instructions.
#define FP8KIT_DECLARE_BUILTINS(Source, Type, Target)                                         \
  SYCL_EXTERNAL std::uint8_t __builtin_spirv_Convert##Source##To##Target##EXT(Type) noexcept; \
  SYCL_EXTERNAL std::uint8_t __builtin_spirv_ClampConvert##Source##To##Target##INTEL(Type) noexcept;
FP8KIT_DECLARE_BUILTINS(FP16, _Float16, E4M3)
FP8KIT_DECLARE_BUILTINS(FP16, _Float16, E5M2)
FP8KIT_DECLARE_BUILTINS(BF16, __bf16, E4M3)
FP8KIT_DECLARE_BUILTINS(BF16, __bf16, E5M2)
#undef FP8KIT_DECLARE_BUILTINS
#endif

namespace fp8kit::detail {

#ifdef FP8KIT_HAS_SPIRV_BUILTINS

#define FP8KIT_CALL_BUILTIN(Source, Type, Target)                                           \
  (cast.overflow == Overflow::saturate                                                      \
       ? ::__builtin_spirv_ClampConvert##Source##To##Target##INTEL(from_bytes<Type>(value)) \
       : ::__builtin_spirv_Convert##Source##To##Target##EXT(from_bytes<Type>(value)))

// The builtins take 16-bit floats, round to nearest even, and leave the bits of NaN open.
template <class F, class Number>
FP8KIT_INLINE bool encode_in_spirv(const Number& value, const Cast& cast, std::uint8_t& code) {
  if constexpr ((is_e4m3fn<F> || is_e5m2<F>) && is_16_bits<Number>) {
    const bool is_nan = (float32_bits(value) & Float32::magnitude_mask) > Float32::infinity;
    if (cast.rounding == Rounding::nearest_even && cast.overflow != Overflow::propagate &&
        !is_nan) {
      if constexpr (is_float16<Number>::value)
        code = is_e4m3fn<F> ? FP8KIT_CALL_BUILTIN(FP16, _Float16, E4M3)
                            : FP8KIT_CALL_BUILTIN(FP16, _Float16, E5M2);
      else
        code = is_e4m3fn<F> ? FP8KIT_CALL_BUILTIN(BF16, __bf16, E4M3)
                            : FP8KIT_CALL_BUILTIN(BF16, __bf16, E5M2);
      return true;
    }
  }
  return false;
}

#undef FP8KIT_CALL_BUILTIN
#undef FP8KIT_HAS_SPIRV_BUILTINS
#else

// Sets `code` and returns true if the device can convert this value to the format F.
template <class F, class Number>
FP8KIT_INLINE bool encode_in_spirv(const Number&, const Cast&, std::uint8_t&) {
  return false;
}

#endif

}  // namespace fp8kit::detail
