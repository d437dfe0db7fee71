// Unaligned loads and stores, and reading a lane type as another.
#pragma once

#include <cstring>
#include <fp8kit/fp8.hpp>

#include "table.hpp"

namespace fp8kit::core::FP8KIT_ISA {

using namespace detail;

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

template <class To, class From>
FP8KIT_INLINE To as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

}  // namespace fp8kit::core::FP8KIT_ISA
