// Exact conversions between IEEE floats and any format of at most 8 bits.
//
// Header-only C++17. It uses integer operations alone, and no table, allocation, exception or
// library call, so it is safe in device code and ignores the floating-point environment.
#pragma once

#include "decode.hpp"
#include "encode.hpp"
#include "format.hpp"
#include "philox.hpp"
