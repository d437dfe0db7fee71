// Unaligned loads and stores, and reading a lane type as another.
#pragma once

#include <cstring>
#include <fp8kit/detail/decode.hpp>
#include <fp8kit/detail/encode.hpp>
#include <fp8kit/detail/philox.hpp>

#include "table.hpp"

#define FP8KIT_LAMBDA __attribute__((always_inline))

namespace fp8kit::core::FP8KIT_ISA {

template <class V>
FP8KIT_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
FP8KIT_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Asks for the `bytes` that lie `ahead` of an address. They may be outside the array.
template <Count bytes>
FP8KIT_INLINE void prefetch(const char* address, Count ahead) {
  for (Count line = 0; line < bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<void*>(std::uintptr_t(address) + ahead + line), 0, 2);
}

// Hides how a value was made. GCC otherwise rebuilds vector constants from general registers in
// every pass of a loop, which costs a third of the speed.
template <class T>
FP8KIT_INLINE T opaque(T value) {
  asm("" : "+m"(value));
  return value;
}

// Has a vector computed here, into a register. GCC otherwise reorders long sums of integers, and
// then runs out of registers for their terms.
template <class V>
FP8KIT_INLINE V in_register(V value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#endif
  return value;
}

template <class To, class From>
FP8KIT_INLINE To as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

}  // namespace fp8kit::core::FP8KIT_ISA
