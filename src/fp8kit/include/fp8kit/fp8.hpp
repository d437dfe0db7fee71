// Exact conversions between C++'s numbers and any float of at most 8 bits, with the interface of
// SYCL's sycl_ext_oneapi_fp8.
//
// Header-only C++17. It uses integer operations alone, and no table, allocation, exception or
// library call, so it is safe in device code and ignores the floating-point environment.
//
// Include this file only. What is in the namespace or the folder `detail` may change.
#pragma once

#include "detail/basic_fp8.hpp"
#include "detail/limits.hpp"

namespace fp8kit {

// SYCL's types. In Python their formats are e4m3fn, e5m2 and e8m0fnu.
template <std::size_t N>
using fp8_e4m3_x = basic_fp8<fp8_format<4, 3, nan_encoding::all_ones>, N>;
template <std::size_t N>
using fp8_e5m2_x = basic_fp8<fp8_format<5, 2>, N>;
template <std::size_t N>
using fp8_e8m0_x = basic_fp8<fp8_format<8, 0, nan_encoding::all_ones, 127, false, false, false>, N>;

using fp8_e4m3 = fp8_e4m3_x<1>;
using fp8_e5m2 = fp8_e5m2_x<1>;
using fp8_e8m0 = fp8_e8m0_x<1>;
using fp8_e4m3_x2 = fp8_e4m3_x<2>;
using fp8_e5m2_x2 = fp8_e5m2_x<2>;
using fp8_e8m0_x2 = fp8_e8m0_x<2>;

}  // namespace fp8kit
