// The lane types of an instruction set whose registers hold FP8KIT_VECTOR_BYTES.
// `portable.cpp` documents the operations that each set adds to them.
#pragma once

#include "../kernels/memory.hpp"

namespace fp8kit::core::FP8KIT_ISA {

using U16 = std::uint16_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using U32 = std::uint32_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using U64 = std::uint64_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using I32 = std::int32_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using F32 = float __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));

FP8KIT_INLINE F32 to_float(U32 integers) { return __builtin_convertvector(I32(integers), F32); }

}  // namespace fp8kit::core::FP8KIT_ISA
