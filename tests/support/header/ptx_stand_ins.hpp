// Takes the place of the header's detail/ptx.hpp, so that a host runs the code around each
// instruction. The conversions are the ones that NVIDIA's toolkit has for the host.
#pragma once

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"  // NVIDIA's header has two
#include <cuda_fp4.h>
#pragma GCC diagnostic pop
#include <cuda_fp6.h>
#include <cuda_fp8.h>

#include "fp8_format.hpp"
#include "numbers.hpp"

#define FP8KIT_PTX
#define FP8KIT_STAND_INS

namespace fp8kit::detail::ptx {

template <class F>
constexpr bool converts_to =
    is_e4m3fn<F> || is_e5m2<F> || is_e2m3fn<F> || is_e3m2fn<F> || is_e2m1fn<F>;

template <class F>
FP8KIT_DEVICE std::uint32_t convert_pair(std::uint32_t low, std::uint32_t high) {
  const float2 pair = {from_bytes<float>(low), from_bytes<float>(high)};
  if (is_e2m1fn<F>) return __nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest);
  if (is_e2m3fn<F> || is_e3m2fn<F>)
    return __nv_cvt_float2_to_fp6x2(pair, is_e2m3fn<F> ? __NV_E2M3 : __NV_E3M2, cudaRoundNearest);
  return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, is_e4m3fn<F> ? __NV_E4M3 : __NV_E5M2);
}

FP8KIT_INLINE std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  return from_bytes<std::uint32_t>(from_bytes<float>(a) * from_bytes<float>(b));
}

FP8KIT_INLINE std::uint32_t divide(std::uint32_t a, std::uint32_t b) {
  return from_bytes<std::uint32_t>(from_bytes<float>(a) / from_bytes<float>(b));
}

}  // namespace fp8kit::detail::ptx
