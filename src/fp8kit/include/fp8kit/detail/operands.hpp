// The types that convert: numbers, and packs of them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef SYCL_LANGUAGE_VERSION
#include <sycl/sycl.hpp>
#endif
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace fp8kit {

// Specialize one of these for any other type whose two bytes are an IEEE half or a bfloat16.
template <class T>
struct is_float16 : std::false_type {};
template <class T>
struct is_bfloat16 : std::false_type {};

// Off x86, g++ 12 defines the macro but has the type in C alone.
#if defined(__FLT16_MANT_DIG__) && !defined(__CUDACC__) && \
    (defined(__clang__) || __GNUC__ >= 13 || defined(__SSE2__))
template <>
struct is_float16<_Float16> : std::true_type {};
#endif

#ifdef SYCL_LANGUAGE_VERSION
template <>
struct is_float16<::sycl::half> : std::true_type {};
#endif
#ifdef SYCL_IMPLEMENTATION_ONEAPI
template <>
struct is_bfloat16<::sycl::ext::oneapi::bfloat16> : std::true_type {};
#endif

#ifdef __CUDACC__
template <>
struct is_float16<__half> : std::true_type {};
template <>
struct is_bfloat16<__nv_bfloat16> : std::true_type {};
#endif

namespace detail {

// A float32 that the compiler sees as an integer, so that fast-math cannot drop the sign of a zero.
struct FloatBits {
  std::uint32_t bits;
};

// Integers have at most 64 bits here, though GNU modes count __int128 among them.
template <class T>
constexpr bool is_number = is_float16<T>::value || is_bfloat16<T>::value ||
                           std::is_same_v<T, float> || std::is_same_v<T, FloatBits> ||
                           std::is_same_v<T, double> || (std::is_integral_v<T> && sizeof(T) <= 8);

template <class T, std::size_t N>
struct PackOf {
  using Element = T;
  static constexpr std::size_t size = N;
};

// A type whose bytes are `size` elements and nothing else.
template <class T>
struct Pack : PackOf<T, 1> {};
template <class T, std::size_t N>
struct Pack<std::array<T, N>> : PackOf<T, N> {};

#ifdef SYCL_LANGUAGE_VERSION
template <class T, std::size_t N>
struct Pack<::sycl::marray<T, N>> : PackOf<T, N> {};
#endif

#ifdef __CUDACC__
template <>
struct Pack<float2> : PackOf<float, 2> {};
template <>
struct Pack<float4> : PackOf<float, 4> {};
template <>
struct Pack<__half2> : PackOf<__half, 2> {};
template <>
struct Pack<__nv_bfloat162> : PackOf<__nv_bfloat16, 2> {};
#endif

template <class T, std::size_t N>
constexpr bool holds_numbers = Pack<T>::size == N && is_number<typename Pack<T>::Element>;

}  // namespace detail
}  // namespace fp8kit
