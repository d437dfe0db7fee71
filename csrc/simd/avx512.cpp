// AVX-512 with BW, DQ, VL, VBMI and VNNI: Ice Lake, Zen 4 and later.
#define FP8KIT_ISA avx512
#define FP8KIT_PAIRS
#define FP8KIT_STREAMS
#define FP8KIT_STRIPS
#define FP8KIT_VECTOR_BYTES 64
#define FP8KIT_BYTE_LOOKUP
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
FP8KIT_INLINE bool any(Comparison bytes) { return _mm512_movepi8_mask(Whole(bytes)); }

FP8KIT_INLINE void stream(char* to, F32 values) {
  _mm512_stream_ps(reinterpret_cast<float*>(to), values);
}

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

FP8KIT_INLINE Split<U8> halves(U16 a, U16 b) {
  const U16 lane = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                    16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
  const U16 even = lane * 0x0404 + 0x0200;
  return {U8(_mm512_permutex2var_epi8(Whole(a), Whole(even + 0x0101), Whole(b))),
          U8(_mm512_permutex2var_epi8(Whole(a), Whole(even), Whole(b)))};
}
FP8KIT_INLINE U8 sign_bytes(U16 a, U16 b) { return halves(a, b).kept; }
FP8KIT_INLINE U8 in_order(U8 bytes) { return bytes; }
FP8KIT_INLINE U8 in_order_twice(U8 bytes) { return bytes; }

FP8KIT_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return U16(_mm512_subs_epu16(Whole(a), Whole(b)));
}
FP8KIT_INLINE U16 shift_left(U16 a, U16 counts) { return a << counts; }

// The entries of a table of 256 bytes that the bytes of `index` name.
FP8KIT_INLINE U32 look_up_bytes(const U32 (&table)[4], U32 index) {
  const Whole low = _mm512_permutex2var_epi8(Whole(table[0]), Whole(index), Whole(table[1]));
  const Whole high = _mm512_permutex2var_epi8(Whole(table[2]), Whole(index), Whole(table[3]));
  return U32(_mm512_mask_blend_epi8(_mm512_movepi8_mask(Whole(index)), low, high));
}

// Lanes with a byte of `high` and a byte of `low` at the top, from the given quarter of each.
FP8KIT_INLINE U32 join_top_bytes(U32 high, U32 low, std::uint32_t quarter) {
  const U32 lane = U32{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + 16 * quarter;
  const Whole index = Whole((lane + 64) << 24 | lane << 16);
  return U32(_mm512_maskz_permutex2var_epi8(0xcccccccccccccccc, Whole(low), index, Whole(high)));
}

// The bfloat16 values of 64 sign-and-magnitude codes, by tables of the magnitudes' two bytes.
FP8KIT_INLINE void look_up_signed(const U32* highs, const U32* lows, U32 codes, F32 (&values)[4]) {
  // This shuffle is the inverse of the one that unpacking makes.
  const U32 lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const U32 order = ((lane & 12) + (lane & 2) * 16 + (lane & 1) * 2) * 0x01010101 + 0x11011000;
  const Whole index = _mm512_permutexvar_epi8(Whole(order), Whole(codes));
  const Whole low = _mm512_permutex2var_epi8(Whole(lows[0]), index, Whole(lows[1]));
  const Whole high = _mm512_permutex2var_epi8(Whole(highs[0]), index, Whole(highs[1])) |
                     Whole(U32(index) & 0x80808080);
  const U32 first = U32(_mm512_unpacklo_epi8(low, high));
  const U32 last = U32(_mm512_unpackhi_epi8(low, high));
  values[0] = F32(first << 16), values[1] = F32(first & 0xffff0000);
  values[2] = F32(last << 16), values[3] = F32(last & 0xffff0000);
}

FP8KIT_INLINE __mmask64 first_bytes(Count count) {
  return count < 64 ? (1ull << count) - 1 : ~0ull;
}
FP8KIT_INLINE U32 load_first_bytes(const char* from, Count count) {
  return count < 64 ? U32(_mm512_maskz_loadu_epi8(first_bytes(count), from)) : load<U32>(from);
}
FP8KIT_INLINE void store_first_bytes(char* to, Count count, U32 bytes) {
  if (count < 64) return _mm512_mask_storeu_epi8(to, first_bytes(count), Whole(bytes));
  store(to, bytes);
}

// 16-bit lanes from the first `count` bytes of `high` and `low`, and then zeros.
FP8KIT_INLINE void join_first_bytes(U32 high, U32 low, Count count, U32& first, U32& last) {
  const U16 lane = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                    16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
  const U16 index = lane * 0x0101 + 0x4000;
  if (count < 64) {
    high = U32(_mm512_maskz_mov_epi8(first_bytes(count), Whole(high)));
    low = U32(_mm512_maskz_mov_epi8(first_bytes(count), Whole(low)));
  }
  first = U32(_mm512_permutex2var_epi8(Whole(low), Whole(index), Whole(high)));
  last = U32(_mm512_permutex2var_epi8(Whole(low), Whole(index + 0x2020), Whole(high)));
}

// Two vectors whose lanes of 32 bits, or of 16, come from a and b in turn.
FP8KIT_INLINE void interleave_words(U32 a, U32 b, U32* both) {
  const U32 index = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  both[0] = U32(_mm512_permutex2var_epi32(Whole(a), Whole(index), Whole(b)));
  both[1] = U32(_mm512_permutex2var_epi32(Whole(a), Whole(index + 8), Whole(b)));
}
FP8KIT_INLINE void interleave_halves(U32 a, U32 b, U32* both) {
  const U32 index = U32{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x200000;
  both[0] = U32(_mm512_permutex2var_epi16(Whole(a), Whole(index), Whole(b)));
  both[1] = U32(_mm512_permutex2var_epi16(Whole(a), Whole(index + 0x100010), Whole(b)));
}

// Adds the products of two pairs of bfloat16 to each lane. It is written in assembly so that the
// compiler uses that extension nowhere else: `dispatch.cpp` checks for it separately.
FP8KIT_INLINE void add_products(F32& sums, U32 a, U32 b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

template <class Address>
FP8KIT_INLINE U32 load_parts(Address address) {
  Whole parts = _mm512_castsi128_si512(load<__m128i>(address(0)));
  parts = _mm512_mask_broadcast_i32x4(parts, 0x00f0, load<__m128i>(address(1)));
  parts = _mm512_mask_broadcast_i32x4(parts, 0x0f00, load<__m128i>(address(2)));
  return U32(_mm512_mask_broadcast_i32x4(parts, 0xf000, load<__m128i>(address(3))));
}
FP8KIT_INLINE U8 repeat_part(const void* from) {
  return U8(_mm512_broadcast_i32x4(load<__m128i>(from)));
}
FP8KIT_INLINE U8 look_up(U8 table, U8 index) {
  return U8(_mm512_shuffle_epi8(Whole(table), Whole(index)));
}
FP8KIT_INLINE void zip_words(U32 a, U32 b, U32* both) {
  both[0] = U32(_mm512_unpacklo_epi32(Whole(a), Whole(b)));
  both[1] = U32(_mm512_unpackhi_epi32(Whole(a), Whole(b)));
}
FP8KIT_INLINE void unzip_words(U32 a, U32 b, U32* both) {
  const U32 even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  both[0] = U32(_mm512_permutex2var_epi32(Whole(a), Whole(even), Whole(b)));
  both[1] = U32(_mm512_permutex2var_epi32(Whole(a), Whole(even + 1), Whole(b)));
}
inline Count group_of_lane(Count lane) { return lane; }
FP8KIT_INLINE U32 round_to_integers(F32 values) { return U32(_mm512_cvtps_epi32(values)); }

using ByteSums = U32;
constexpr int weight_bias = 16;
FP8KIT_INLINE ByteSums add_byte_products(ByteSums sums, U8 weights, U32 digits) {
  return U32(_mm512_dpbusd_epi32(Whole(sums), Whole(weights), Whole(digits)));
}
template <int bits>
FP8KIT_INLINE U32 shifted_sums(ByteSums sums) {
  return sums << bits;
}

FP8KIT_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
FP8KIT_INLINE float sum_of_lanes(F32 values) { return _mm512_reduce_add_ps(values); }

FP8KIT_INLINE U16 load_int8(const char* from) {
  return U16(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}
FP8KIT_INLINE F32 widen_first_halves(U16 a) {
  return _mm512_cvtph_ps(_mm512_castsi512_si256(Whole(a)));
}
FP8KIT_INLINE F32 widen_last_halves(U16 a) {
  return _mm512_cvtph_ps(_mm512_extracti64x4_epi64(Whole(a), 1));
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
FP8KIT_INLINE F64 load_widened(const float* from) { return _mm512_cvtps_pd(load<__m256>(from)); }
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
