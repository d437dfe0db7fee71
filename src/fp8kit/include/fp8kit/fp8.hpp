// Exact conversions between C++'s numbers and any float of at most 8 bits, with the interface of
// SYCL's sycl_ext_oneapi_fp8.
//
// Header-only C++17. It uses integer operations and a device's own FP8 conversions, and no table,
// allocation, exception or library call, so it is safe in device code and ignores the
// floating-point environment.
//
// Include this file only. What is in the namespace or the folder `detail` may change.
#pragma once

#include "detail/basic_fp8.hpp"
#include "detail/limits.hpp"
#include "detail/sycl_types.hpp"

namespace fp8kit {

using fp8_e4m3 = fp8_e4m3_x<1>;
using fp8_e5m2 = fp8_e5m2_x<1>;
using fp8_e8m0 = fp8_e8m0_x<1>;
using fp8_e4m3_x2 = fp8_e4m3_x<2>;
using fp8_e5m2_x2 = fp8_e5m2_x<2>;
using fp8_e8m0_x2 = fp8_e8m0_x<2>;

}  // namespace fp8kit
