// AVX2 with F16C and FMA.
#define FP8KIT_ISA avx2
#define FP8KIT_STREAMS
#define FP8KIT_STRIPS
#define FP8KIT_TINY_ROW
#define FP8KIT_VECTOR_BYTES 32
#include <immintrin.h>

#include "vectors.hpp"

namespace fp8kit::core::avx2 {

using Whole = __m256i;
using Half = __m128i;

FP8KIT_INLINE Half low_half(Whole v) { return _mm256_castsi256_si128(v); }
FP8KIT_INLINE Half high_half(Whole v) { return _mm256_extracti128_si256(v, 1); }
FP8KIT_INLINE Whole in_order(Whole quarters) { return _mm256_permute4x64_epi64(quarters, 0xd8); }

FP8KIT_INLINE bool any_above(U16 a, U16 b) {
  return _mm256_movemask_epi8(_mm256_cmpgt_epi16(Whole(a), Whole(b)));
}
FP8KIT_INLINE bool any_above(U32 a, U32 b) {
  return _mm256_movemask_epi8(_mm256_cmpgt_epi32(Whole(a), Whole(b)));
}
FP8KIT_INLINE bool any_above(U64 a, U64 b) {
  return _mm256_movemask_epi8(_mm256_cmpgt_epi64(Whole(a), Whole(b)));
}
FP8KIT_INLINE bool any(Comparison bytes) { return _mm256_movemask_epi8(Whole(bytes)); }

FP8KIT_INLINE void stream(char* to, F32 values) {
  _mm256_stream_ps(reinterpret_cast<float*>(to), values);
}

FP8KIT_INLINE U32 max_of_pairs(U32 a, U32 b) {
  const U32 even = U32(_mm256_shuffle_ps(__m256(a), __m256(b), 0x88));
  const U32 odd = U32(_mm256_shuffle_ps(__m256(a), __m256(b), 0xdd));
  return U32(in_order(Whole(greater(even, odd))));
}

// These work within each 128-bit half, and the order is put right once, at the end.
FP8KIT_INLINE Split<U16> halves(U32 a, U32 b) {
  const Whole gather = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const Whole x = _mm256_shuffle_epi8(Whole(a), gather), y = _mm256_shuffle_epi8(Whole(b), gather);
  return {U16(_mm256_unpackhi_epi64(x, y)), U16(_mm256_unpacklo_epi64(x, y))};
}
FP8KIT_INLINE Split<U8> halves(U16 a, U16 b) {
  const Whole gather = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  const Whole x = _mm256_shuffle_epi8(Whole(a), gather), y = _mm256_shuffle_epi8(Whole(b), gather);
  return {U8(_mm256_unpackhi_epi64(x, y)), U8(_mm256_unpacklo_epi64(x, y))};
}
FP8KIT_INLINE U8 sign_bytes(U16 a, U16 b) { return U8(_mm256_packs_epi16(Whole(a), Whole(b))); }
FP8KIT_INLINE U8 in_order(U8 bytes) { return U8(in_order(Whole(bytes))); }
FP8KIT_INLINE U8 in_order_twice(U8 bytes) {
  return U8(_mm256_permutevar8x32_epi32(Whole(bytes), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

FP8KIT_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return U16(_mm256_subs_epu16(Whole(a), Whole(b)));
}
// AVX2 cannot shift 16-bit lanes by different counts, so this multiplies by a power from a table.
FP8KIT_INLINE U16 shift_left(U16 a, U16 counts) {
  const Whole powers = _mm256_set1_epi64x(0x8040201008040201);
  return a * U16(_mm256_shuffle_epi8(powers, Whole(counts | 0x8000)));
}

FP8KIT_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
FP8KIT_INLINE float sum_of_lanes(F32 values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

FP8KIT_INLINE U16 load_int8(const char* from) {
  return U16(_mm256_cvtepi8_epi16(load<Half>(from)));
}
FP8KIT_INLINE F32 widen_first_halves(U16 a) { return _mm256_cvtph_ps(low_half(Whole(a))); }
FP8KIT_INLINE F32 widen_last_halves(U16 a) { return _mm256_cvtph_ps(high_half(Whole(a))); }

// The even or the odd bytes, extended with their signs, times a factor in the same byte of each
// lane.
FP8KIT_INLINE U16 multiply_int8(U8 bytes, U16 factors) {
  return U16(_mm256_maddubs_epi16(Whole(factors), Whole(bytes)));
}

template <class Address>
FP8KIT_INLINE U32 load_parts(Address address) {
  return U32(_mm256_inserti128_si256(_mm256_castsi128_si256(load<Half>(address(0))),
                                     load<Half>(address(1)), 1));
}
FP8KIT_INLINE U8 repeat_part(const void* from) {
  return U8(_mm256_broadcastsi128_si256(load<Half>(from)));
}
FP8KIT_INLINE U8 look_up(U8 table, U8 index) {
  return U8(_mm256_shuffle_epi8(Whole(table), Whole(index)));
}
FP8KIT_INLINE void zip_words(U32 a, U32 b, U32* both) {
  both[0] = U32(_mm256_unpacklo_epi32(Whole(a), Whole(b)));
  both[1] = U32(_mm256_unpackhi_epi32(Whole(a), Whole(b)));
}
FP8KIT_INLINE void unzip_words(U32 a, U32 b, U32* both) {
  both[0] = U32(_mm256_shuffle_ps(__m256(a), __m256(b), 0x88));
  both[1] = U32(_mm256_shuffle_ps(__m256(a), __m256(b), 0xdd));
}
inline Count group_of_lane(Count lane) { return (lane & 1) | (lane & 2) << 1 | (lane & 4) >> 1; }
FP8KIT_INLINE U32 round_to_integers(F32 values) { return U32(_mm256_cvtps_epi32(values)); }

// Each lane is two 16-bit sums, which stay below 8 * 31 * 128.
using ByteSums = U16;
constexpr int weight_bias = 16;
FP8KIT_INLINE ByteSums add_byte_products(ByteSums sums, U8 weights, U32 digits) {
  return in_register(U16(sums + U16(_mm256_maddubs_epi16(Whole(weights), Whole(digits)))));
}
template <int bits>
FP8KIT_INLINE U32 shifted_sums(ByteSums sums) {
  constexpr int by_factor = bits < 15 ? bits : 0;
  return U32(_mm256_madd_epi16(Whole(sums), _mm256_set1_epi16(1 << by_factor)))
         << (bits - by_factor);
}

FP8KIT_INLINE U32 load_uint8(const char* from) {
  return U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<long long>(from))));
}
FP8KIT_INLINE U32 load_uint16(const char* from) {
  return U32(_mm256_cvtepu16_epi32(load<Half>(from)));
}
FP8KIT_INLINE U64 load_uint16_wide(const char* from) {
  return U64(_mm256_cvtepu16_epi64(_mm_cvtsi64_si128(load<long long>(from))));
}

FP8KIT_INLINE Half pack_words(Whole v) { return _mm_packus_epi32(low_half(v), high_half(v)); }
FP8KIT_INLINE void store_uint16(char* to, U32 lanes) { store(to, pack_words(Whole(lanes))); }
FP8KIT_INLINE void store_uint8(char* to, U32 lanes) {
  const Half words = pack_words(Whole(lanes));
  store(to, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
}
FP8KIT_INLINE void store_uint8(char* to, U64 lanes) {
  const Half bytes = _mm_shuffle_epi8(pack_words(Whole(lanes)), _mm_cvtsi32_si128(0x0c080400));
  store(to, _mm_cvtsi128_si32(bytes));
}

FP8KIT_INLINE void store_interleaved(char* to, U64 a, U64 b) {
  const Whole x = in_order(Whole(a)), y = in_order(Whole(b));
  store(to, _mm256_unpacklo_epi64(x, y));
  store(to + 32, _mm256_unpackhi_epi64(x, y));
}

FP8KIT_INLINE void store_float64(char* to, F32 values) {
  store(to, _mm256_cvtps_pd(_mm256_castps256_ps128(values)));
  store(to + 32, _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1)));
}
FP8KIT_INLINE F64 load_widened(const float* from) { return _mm256_cvtps_pd(load<__m128>(from)); }
FP8KIT_INLINE F32 load_float16(const char* from) { return _mm256_cvtph_ps(load<Half>(from)); }
FP8KIT_INLINE void store_float16(char* to, F32 values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace fp8kit::core::avx2

namespace fp8kit::detail {

using core::avx2::U64;

template <>
FP8KIT_INLINE U64 multiply_low_words(U64 a, U64 b) {
  return U64(_mm256_mul_epu32(__m256i(a), __m256i(b)));
}

}  // namespace fp8kit::detail

#include "../kernels/all.hpp"
