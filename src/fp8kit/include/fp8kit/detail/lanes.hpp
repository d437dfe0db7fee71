// The conversions are written once over a type V: an unsigned integer, or a GCC/Clang vector of
// them. These are the few operations that the two do not spell alike.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define FP8KIT_DEVICE __host__ __device__
#else
#define FP8KIT_DEVICE
#endif

// Forced inlining leaves no copy for the linker to share between instruction sets.
#define FP8KIT_INLINE FP8KIT_DEVICE inline __attribute__((always_inline))

namespace fp8kit::detail {

// The bit layout of a float that is being converted.
template <class Word, int FractionBits, int Bias>
struct Layout {
  using Bits = Word;
  static constexpr int width = 8 * sizeof(Word);
  static constexpr int fraction_bits = FractionBits;
  static constexpr int bias = Bias;
  static constexpr Word magnitude_mask = Word(~Word(0)) >> 1;
  static constexpr Word implicit_bit = Word(1) << FractionBits;
  static constexpr Word infinity = magnitude_mask - (implicit_bit - 1);
  static constexpr Word quiet_nan = infinity | (implicit_bit >> 1);
};

using Float16 = Layout<std::uint16_t, 10, 15>;
using Bfloat16 = Layout<std::uint16_t, 7, 127>;
using Float32 = Layout<std::uint32_t, 23, 127>;
using Float64 = Layout<std::uint64_t, 52, 1023>;

template <class V, class Word>
FP8KIT_INLINE V splat(Word word) {
  return V{} + word;
}

template <class V>
FP8KIT_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}

template <class V>
FP8KIT_INLINE V greater(V a, V b) {
  return a < b ? b : a;
}

// The 64-bit products of the low 32 bits of each 64-bit lane.
template <class V>
FP8KIT_INLINE V multiply_low_words(V a, V b) {
  return (a & 0xffffffffu) * (b & 0xffffffffu);
}

}  // namespace fp8kit::detail
