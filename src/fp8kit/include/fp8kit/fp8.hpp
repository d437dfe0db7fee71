// Exact conversions between C++'s numbers and any float of at most 8 bits, with the interface of
// SYCL's sycl_ext_oneapi_fp8, and the quantization of one MX or NVFP4 block.
//
// Header-only C++17. It uses integer operations and a device's own exact instructions, and no
// table, allocation, exception or library call, so it is safe in device code and ignores the
// floating-point environment.
//
// Include this file only. What is in the namespace or the folder `detail` may change.
#pragma once

#include "detail/aliases.hpp"
#include "detail/blocks.hpp"
#include "detail/limits.hpp"
