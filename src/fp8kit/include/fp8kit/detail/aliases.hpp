// The names of the common types.
#pragma once

#include "basic_fp8.hpp"
#include "packed_fp4.hpp"
#include "sycl_types.hpp"

namespace fp8kit {

using fp8_e4m3 = fp8_e4m3_x<1>;
using fp8_e5m2 = fp8_e5m2_x<1>;
using fp8_e8m0 = fp8_e8m0_x<1>;
using fp8_e4m3_x2 = fp8_e4m3_x<2>;
using fp8_e5m2_x2 = fp8_e5m2_x<2>;
using fp8_e8m0_x2 = fp8_e8m0_x<2>;

template <std::size_t N>
using fp8_e4m3fnuz_x = basic_fp8<fp8_format<4, 3, nan_encoding::negative_zero>, N>;
using fp8_e4m3fnuz = fp8_e4m3fnuz_x<1>;
using fp8_e4m3fnuz_x2 = fp8_e4m3fnuz_x<2>;

template <std::size_t N>
using fp8_e5m2fnuz_x = basic_fp8<fp8_format<5, 2, nan_encoding::negative_zero>, N>;
using fp8_e5m2fnuz = fp8_e5m2fnuz_x<1>;
using fp8_e5m2fnuz_x2 = fp8_e5m2fnuz_x<2>;

template <std::size_t N>
using fp8_e4m3b11fnuz_x = basic_fp8<fp8_format<4, 3, nan_encoding::negative_zero, 11>, N>;
using fp8_e4m3b11fnuz = fp8_e4m3b11fnuz_x<1>;
using fp8_e4m3b11fnuz_x2 = fp8_e4m3b11fnuz_x<2>;

// An FP6 element takes a whole byte, as it does in Python.
template <std::size_t N>
using fp6_e2m3_x = basic_fp8<fp8_format<2, 3, nan_encoding::none>, N>;
using fp6_e2m3 = fp6_e2m3_x<1>;
using fp6_e2m3_x2 = fp6_e2m3_x<2>;

template <std::size_t N>
using fp6_e3m2_x = basic_fp8<fp8_format<3, 2, nan_encoding::none>, N>;
using fp6_e3m2 = fp6_e3m2_x<1>;
using fp6_e3m2_x2 = fp6_e3m2_x<2>;

// One FP4 element takes a byte, and so does a pair, as in CUDA and torch.
using fp4_e2m1 = basic_fp8<fp8_format<2, 1, nan_encoding::none>>;
template <std::size_t N>
using fp4_e2m1_x = packed_fp4<fp4_e2m1::format_type, N>;
using fp4_e2m1_x2 = fp4_e2m1_x<2>;

}  // namespace fp8kit
