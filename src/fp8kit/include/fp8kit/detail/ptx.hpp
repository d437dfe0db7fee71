// The instructions that the header uses on NVIDIA's GPUs. Each takes float32 values as their bits.
//
// They are written as assembly, so that --use_fast_math and its kin cannot change them.
#pragma once

#include "fp8_format.hpp"

#ifdef __CUDA_ARCH__
#define FP8KIT_PTX

namespace fp8kit::detail::ptx {

// Only targets with a suffix, such as sm_100a and sm_120f, convert to FP6 and FP4.
#if __CUDA_ARCH__ >= 1000 && defined(__CUDA_ARCH_FAMILY_SPECIFIC__)
template <class F>
constexpr bool converts_to =
    is_e4m3fn<F> || is_e5m2<F> || is_e2m3fn<F> || is_e3m2fn<F> || is_e2m1fn<F>;
#else
template <class F>
constexpr bool converts_to = __CUDA_ARCH__ >= 890 && (is_e4m3fn<F> || is_e5m2<F>);
#endif

// Zero, though the compiler cannot tell: a thread's own lane is not among the lanes below it.
FP8KIT_INLINE std::uint32_t hidden_zero() {
  std::uint32_t own, below;
  asm("mov.u32 %0, %%lanemask_eq;" : "=r"(own));
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(below));
  return own & below;
}

// The instruction puts its first operand's code in the upper half of a result of this type.
#define FP8KIT_CONVERT(format, type)                                                           \
  asm("{ .reg .b" type " pair; cvt.rn.satfinite." format "x2.f32 pair, %2, %1; cvt.u32.u" type \
      " %0, pair; }"                                                                           \
      : "=r"(codes)                                                                            \
      : "f"(__uint_as_float(low)), "f"(__uint_as_float(high)))

// Two codes, rounded to nearest even and saturated. Each has four bits in e2m1fn, and otherwise a
// byte. NaN does not give our code: it loses its sign, or becomes the max.
template <class F>
FP8KIT_INLINE std::uint32_t convert_pair(std::uint32_t low, std::uint32_t high) {
  static_assert(converts_to<F>);
  std::uint32_t codes;
  if constexpr (is_e4m3fn<F>) FP8KIT_CONVERT("e4m3", "16");
  if constexpr (is_e5m2<F>) FP8KIT_CONVERT("e5m2", "16");
  if constexpr (is_e2m3fn<F>) FP8KIT_CONVERT("e2m3", "16");
  if constexpr (is_e3m2fn<F>) FP8KIT_CONVERT("e3m2", "16");
  if constexpr (is_e2m1fn<F>) FP8KIT_CONVERT("e2m1", "8");
  // ptxas 12 may take wrong bytes when it merges the conversion with later moves of single bytes,
  // as in a transpose. The xor keeps them apart.
  return codes ^ hidden_zero();
}

#undef FP8KIT_CONVERT

// These two round to nearest even, keep subnormals, and are never fused with an addition.
FP8KIT_INLINE std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(__uint_as_float(a)), "f"(__uint_as_float(b)));
  return __float_as_uint(product);
}

FP8KIT_INLINE std::uint32_t divide(std::uint32_t a, std::uint32_t b) {
  float quotient;
  asm("div.rn.f32 %0, %1, %2;" : "=f"(quotient) : "f"(__uint_as_float(a)), "f"(__uint_as_float(b)));
  return __float_as_uint(quotient);
}

}  // namespace fp8kit::detail::ptx

#endif
