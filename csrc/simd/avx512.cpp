// AVX-512 with BW, DQ, VL and VBMI: Ice Lake, Zen 4 and later.
#define FP8KIT_ISA avx512
#define FP8KIT_VECTOR_BYTES 64
// GCC 12 takes the deliberately undefined operands in its own header for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "vectors.hpp"

namespace fp8kit::core::avx512 {

using Whole = __m512i;

FP8KIT_INLINE bool any_above(U16 a, U16 b) { return _mm512_cmpgt_epi16_mask(Whole(a), Whole(b)); }
FP8KIT_INLINE bool any_above(U32 a, U32 b) { return _mm512_cmpgt_epi32_mask(Whole(a), Whole(b)); }
FP8KIT_INLINE bool any_above(U64 a, U64 b) { return _mm512_cmpgt_epi64_mask(Whole(a), Whole(b)); }
FP8KIT_INLINE bool any_equal(U32 a, U32 b) { return _mm512_cmpeq_epi32_mask(Whole(a), Whole(b)); }

FP8KIT_INLINE U32 max_of_pairs(U32 a, U32 b) {
  const U32 even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return greater(U32(_mm512_permutex2var_epi32(Whole(a), Whole(even), Whole(b))),
                 U32(_mm512_permutex2var_epi32(Whole(a), Whole(even + 1), Whole(b))));
}

FP8KIT_INLINE Split<U16> halves(U32 a, U32 b) {
  const U16 even = {0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                    32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62};
  return {U16(_mm512_permutex2var_epi16(Whole(a), Whole(even + 1), Whole(b))),
          U16(_mm512_permutex2var_epi16(Whole(a), Whole(even), Whole(b)))};
}

FP8KIT_INLINE U32 load_uint8(const char* from) {
  return U32(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}
FP8KIT_INLINE U32 load_uint16(const char* from) {
  return U32(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}
FP8KIT_INLINE U64 load_uint16_wide(const char* from) {
  return U64(_mm512_cvtepu16_epi64(load<__m128i>(from)));
}

FP8KIT_INLINE void store_uint16(char* to, U32 lanes) {
  store(to, _mm512_cvtepi32_epi16(Whole(lanes)));
}
FP8KIT_INLINE void store_uint8(char* to, U16 lanes) {
  store(to, _mm512_cvtepi16_epi8(Whole(lanes)));
}
FP8KIT_INLINE void store_uint8(char* to, U32 lanes) {
  store(to, _mm512_cvtepi32_epi8(Whole(lanes)));
}
FP8KIT_INLINE void store_uint8(char* to, U64 lanes) {
  store(to, _mm_cvtsi128_si64(_mm512_cvtepi64_epi8(Whole(lanes))));
}

FP8KIT_INLINE void store_interleaved(char* to, U64 a, U64 b) {
  const U64 first = {0, 8, 1, 9, 2, 10, 3, 11};
  store(to, _mm512_permutex2var_epi64(Whole(a), Whole(first), Whole(b)));
  store(to + 64, _mm512_permutex2var_epi64(Whole(a), Whole(first + 4), Whole(b)));
}

FP8KIT_INLINE void store_float64(char* to, F32 values) {
  store(to, _mm512_cvtps_pd(_mm512_castps512_ps256(values)));
  store(to + 64, _mm512_cvtps_pd(_mm512_extractf32x8_ps(values, 1)));
}
FP8KIT_INLINE F32 load_float16(const char* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
FP8KIT_INLINE void store_float16(char* to, F32 values) {
  store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace fp8kit::core::avx512

namespace fp8kit::detail {

using core::avx512::U64;

template <>
FP8KIT_INLINE U64 multiply_low_words(U64 a, U64 b) {
  return U64(_mm512_mul_epu32(__m512i(a), __m512i(b)));
}

}  // namespace fp8kit::detail

#include "../kernels/all.hpp"
