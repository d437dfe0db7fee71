// One lane: the header's scalar code, for any CPU. This file also says what each operation means.
#define FP8KIT_ISA portable
#include <type_traits>

#include "../kernels/memory.hpp"

namespace fp8kit::core::portable {

using U8 = std::uint8_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;
using I32 = std::int32_t;
using F32 = float;
using F64 = double;

FP8KIT_INLINE F32 to_float(U32 integer) { return F32(I32(integer)); }
FP8KIT_INLINE U32 truncate(F32 value) {
  return value > -0x1p31f && value < 0x1p31f ? I32(value) : 0;
}

// Rounded once or twice, and in any order: only for sums that promise a bound instead of bits.
FP8KIT_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
FP8KIT_INLINE float sum_of_lanes(F32 value) { return value; }

// Whether any lane of `a` is above that of `b`, both read as signed.
template <class V>
FP8KIT_INLINE bool any_above(V a, V b) {
  return std::make_signed_t<V>(a) > std::make_signed_t<V>(b);
}

// Whether a comparison of bytes holds in any lane.
FP8KIT_INLINE bool any(bool comparison) { return comparison; }

// The maxima of neighbouring lanes, in order, of `a` followed by `b`.
FP8KIT_INLINE U32 max_of_pairs(U32 a, U32 b) { return greater(a, b); }

// Loads that extend each element with zeros, and stores of lanes that fit their elements.
FP8KIT_INLINE U32 load_uint8(const char* from) { return load<std::uint8_t>(from); }
FP8KIT_INLINE U32 load_uint16(const char* from) { return load<std::uint16_t>(from); }
FP8KIT_INLINE U64 load_uint16_wide(const char* from) { return load<std::uint16_t>(from); }
FP8KIT_INLINE void store_uint8(char* to, U64 lanes) { store(to, std::uint8_t(lanes)); }
FP8KIT_INLINE void store_uint16(char* to, U64 lanes) { store(to, std::uint16_t(lanes)); }
FP8KIT_INLINE void store_uint32(char* to, U64 lanes) { store(to, std::uint32_t(lanes)); }

// Stores a[0], b[0], a[1], b[1] and so on.
FP8KIT_INLINE void store_interleaved(char* to, U64 a, U64 b) {
  store(to, a);
  store(to + 8, b);
}

FP8KIT_INLINE void store_float64(char* to, F32 value) { store(to, double(value)); }
FP8KIT_INLINE F64 load_widened(const float* from) { return *from; }
FP8KIT_INLINE void store_narrowed(float* to, F64 value) { *to = float(value); }

FP8KIT_INLINE F32 load_float16(const char* from) {
  const U32 half = load_uint16(from), magnitude = half & 0x7fff;
  const U32 rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const U32 bits = magnitude < 0x400 ? as<U32>(to_float(magnitude) * 0x1p-24f)
                                     : (magnitude << 13) + (rebias << 23);
  return as<F32>(bits | (half >> 15 << 31));
}

// Rounds to nearest even.
FP8KIT_INLINE void store_float16(char* to, F32 value) {
  const U32 bits = as<U32>(value), magnitude = bits & Float32::magnitude_mask;
  U32 half = 0x7e00;
  if (magnitude < as<U32>(0x1p-14f)) {
    half = as<U32>(as<F32>(magnitude) + 0.5f) - as<U32>(0.5f);  // 0.5's last place is 2^-24
  } else if (magnitude <= Float32::infinity) {
    const U32 rebiased = magnitude - ((127 - 15) << 23);
    half = lesser((rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13, U32(0x7c00));
  }
  store_uint16(to, half | (bits >> 31 << 15));
}

}  // namespace fp8kit::core::portable

#include "../kernels/all.hpp"
