// Compiles every kernel for the instruction set whose file includes this one.
//
// Kernels call nothing from the standard library but memcpy: the linker keeps one copy of an inline
// function, and it could keep the one that needs AVX2.
#pragma once

#include "decode.hpp"
#include "encode.hpp"
#include "quantize.hpp"
#include "random.hpp"
#include "scale.hpp"

#define FP8KIT_QUOTE(name) #name
#define FP8KIT_NAME(name) FP8KIT_QUOTE(name)

namespace fp8kit::core::FP8KIT_ISA {

const Kernels kernels = {
    FP8KIT_NAME(FP8KIT_ISA), encode, decode, generate, measure, choose_scales, spread, quantize,
};

}  // namespace fp8kit::core::FP8KIT_ISA
