// Codes of four bits or fewer, two to a byte, with the even one in the low half.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// Compilers turn both of these loops into vector code. `count` is that of the codes, and even.
inline void pack(const char* __restrict codes, Count count, char* __restrict bytes) {
  for (Count at = 0; at < count / 2; ++at) {
    const auto pair = load<std::uint16_t>(codes + 2 * at);
    bytes[at] = char(pair | pair >> 4);
  }
}

inline void unpack(const char* __restrict bytes, Count count, char* __restrict codes) {
  for (Count at = 0; at < count / 2; ++at) {
    const std::uint16_t byte = std::uint8_t(bytes[at]);
    store(codes + 2 * at, std::uint16_t((byte | byte << 4) & 0x0f0f));
  }
}

#ifdef FP8KIT_NIBBLE_LOOKUP
// Looks up the two bytes of each code's bfloat16 value, 64 codes at a time. Each half of a vector
// then holds values of one group of 16, so a group's sum is scaled once.
template <int shift, bool wide>
float dot_nibbles_of(const NibbleRun& run) {
  const auto table = [](const std::uint8_t* entries) {
    return _mm256_broadcastsi128_si256(load<__m128i>(entries));
  };
  const __m256i high = table(run.table->high), low = table(run.table->low);
  const __m256i nibble = _mm256_set1_epi8(15), top = _mm256_set1_epi32(-0x10000);
  __m256 sums[2] = {};
  const std::uint8_t* codes = run.scales;
  for (Count at = 0; at < run.length; at += nibble_step, codes += (wide ? 16 : 4) >> shift) {
    prefetch<1>(run.bytes + at / 2, 1024);
    const __m256i bytes = load<__m256i>(run.bytes + at / 2);
    const __m256i even = bytes & nibble, odd = _mm256_srli_epi16(bytes, 4) & nibble;
    const __m256i halves[2][2] = {{_mm256_shuffle_epi8(low, even), _mm256_shuffle_epi8(high, even)},
                                  {_mm256_shuffle_epi8(low, odd), _mm256_shuffle_epi8(high, odd)}};
    const auto scale_of = [&](Count group) {
      const Count block = group >> shift;
      return _mm256_set1_ps(wide ? load<float>(codes + 4 * block)
                                 : run.table->scales[codes[block]]);
    };
#pragma GCC unroll 2
    for (int side = 0; side < 2; ++side) {
      __m256 part = {};
#pragma GCC unroll 2
      for (int parity = 0; parity < 2; ++parity) {
        const __m256i a = halves[parity][0], b = halves[parity][1];
        const __m256i pairs = side ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
        const float* const x = run.x + at + 32 * side + 16 * parity;
        const __m256 first = __m256(_mm256_slli_epi32(pairs, 16));
        part = parity ? _mm256_fmadd_ps(first, load<__m256>(x), part) : first * load<__m256>(x);
        part = _mm256_fmadd_ps(__m256(pairs & top), load<__m256>(x + 8), part);
      }
      const __m256 scales = _mm256_blend_ps(scale_of(side), scale_of(side + 2), 0xf0);
      sums[side] = _mm256_fmadd_ps(part, scales, sums[side]);
    }
  }
  const __m256 sum = sums[0] + sums[1];
  return ((sum[0] + sum[4]) + (sum[1] + sum[5])) + ((sum[2] + sum[6]) + (sum[3] + sum[7]));
}

inline float dot_nibbles(const NibbleRun& run) {
  if (run.wide) return run.shift ? dot_nibbles_of<1, true>(run) : dot_nibbles_of<0, true>(run);
  return run.shift ? dot_nibbles_of<1, false>(run) : dot_nibbles_of<0, false>(run);
}
#else
constexpr float (*dot_nibbles)(const NibbleRun&) = nullptr;
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
