// Requests to the optimizer.
#pragma once

#include "lanes.hpp"

// Inlining lets an optimizer drop the modes that a call does not use. Without one, every call
// would carry them all.
#if defined(__OPTIMIZE__) || defined(__CUDA_ARCH__)
#define FP8KIT_INLINE_IF_OPTIMIZED FP8KIT_INLINE
#else
#define FP8KIT_INLINE_IF_OPTIMIZED FP8KIT_DEVICE inline
#endif

// A GPU keeps an array in registers only if the loops over it are unrolled. 32 is an MX block.
#ifdef __CUDA_ARCH__
#define FP8KIT_UNROLL _Pragma("unroll 32")
#else
#define FP8KIT_UNROLL
#endif
