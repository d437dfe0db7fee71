// NEON, which every 64-bit Arm CPU has.
#define FP8KIT_ISA neon
#define FP8KIT_VECTOR_BYTES 16
#include <arm_neon.h>

#include "vectors.hpp"

namespace fp8kit::core::neon {

template <class V>
FP8KIT_INLINE bool any_above(V a, V b) {
  using Signed = decltype(a > b);
  return vmaxvq_u32(uint32x4_t(Signed(a) > Signed(b)));
}
FP8KIT_INLINE bool any(Comparison bytes) { return vmaxvq_u32(uint32x4_t(bytes)); }

FP8KIT_INLINE U32 max_of_pairs(U32 a, U32 b) {
  return U32(vpmaxq_u32(uint32x4_t(a), uint32x4_t(b)));
}

FP8KIT_INLINE Split<U16> halves(U32 a, U32 b) {
  const uint16x8x2_t parts = vuzpq_u16(uint16x8_t(a), uint16x8_t(b));
  return {U16(parts.val[1]), U16(parts.val[0])};
}
FP8KIT_INLINE Split<U8> halves(U16 a, U16 b) {
  const uint8x16x2_t parts = vuzpq_u8(uint8x16_t(a), uint8x16_t(b));
  return {U8(parts.val[1]), U8(parts.val[0])};
}
FP8KIT_INLINE U8 sign_bytes(U16 a, U16 b) { return halves(a, b).kept; }
FP8KIT_INLINE U8 in_order(U8 bytes) { return bytes; }
FP8KIT_INLINE U8 in_order_twice(U8 bytes) { return bytes; }

FP8KIT_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return U16(vqsubq_u16(uint16x8_t(a), uint16x8_t(b)));
}
FP8KIT_INLINE U16 shift_left(U16 a, U16 counts) { return a << counts; }

template <class Address>
FP8KIT_INLINE U32 load_parts(Address address) {
  return load<U32>(address(0));
}
FP8KIT_INLINE U8 repeat_part(const void* from) { return load<U8>(from); }
FP8KIT_INLINE U8 look_up(U8 table, U8 index) {
  return U8(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
}
FP8KIT_INLINE void zip_words(U32 a, U32 b, U32* both) {
  both[0] = U32(vzip1q_u32(uint32x4_t(a), uint32x4_t(b)));
  both[1] = U32(vzip2q_u32(uint32x4_t(a), uint32x4_t(b)));
}
FP8KIT_INLINE void unzip_words(U32 a, U32 b, U32* both) {
  both[0] = U32(vuzp1q_u32(uint32x4_t(a), uint32x4_t(b)));
  both[1] = U32(vuzp2q_u32(uint32x4_t(a), uint32x4_t(b)));
}
inline Count group_of_lane(Count lane) { return lane; }
FP8KIT_INLINE U32 round_to_integers(F32 values) { return U32(vcvtnq_s32_f32(float32x4_t(values))); }

// The dot product is an extension. Unless the build assumes it, it is written in assembly so that
// the compiler uses it nowhere else: `dispatch.cpp` checks for it separately.
using ByteSums = U32;
constexpr int weight_bias = 0;
FP8KIT_INLINE ByteSums add_byte_products(ByteSums sums, U8 weights, U32 digits) {
#ifdef __ARM_FEATURE_DOTPROD
  return U32(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(digits)));
#else
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums)
      : "w"(weights), "w"(digits));
  return sums;
#endif
}
template <int bits>
FP8KIT_INLINE U32 shifted_sums(ByteSums sums) {
  return sums << bits;
}

FP8KIT_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
  return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
FP8KIT_INLINE float sum_of_lanes(F32 values) { return vaddvq_f32(float32x4_t(values)); }

FP8KIT_INLINE U16 load_int8(const char* from) { return U16(vmovl_s8(load<int8x8_t>(from))); }
FP8KIT_INLINE F32 widen_first_halves(U16 a) {
  return F32(vcvt_f32_f16(vget_low_f16(float16x8_t(a))));
}
FP8KIT_INLINE F32 widen_last_halves(U16 a) { return F32(vcvt_high_f32_f16(float16x8_t(a))); }

FP8KIT_INLINE U32 load_uint8(const char* from) {
  return U32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<std::uint32_t>(from))))));
}
FP8KIT_INLINE U32 load_uint16(const char* from) { return U32(vmovl_u16(load<uint16x4_t>(from))); }
FP8KIT_INLINE U64 load_uint16_wide(const char* from) {
  return U64{load<std::uint16_t>(from), load<std::uint16_t>(from + 2)};
}

FP8KIT_INLINE void store_uint16(char* to, U32 lanes) { store(to, vmovn_u32(uint32x4_t(lanes))); }
FP8KIT_INLINE void store_uint8(char* to, U32 lanes) {
  const uint8x8_t bytes = vqtbl1_u8(uint8x16_t(lanes), vcreate_u8(0x0c080400));
  store(to, vget_lane_u32(vreinterpret_u32_u8(bytes), 0));
}
FP8KIT_INLINE void store_uint8(char* to, U64 lanes) {
  store(to, std::uint16_t(lanes[0] | lanes[1] << 8));
}

FP8KIT_INLINE void store_interleaved(char* to, U64 a, U64 b) {
  store(to, vzip1q_u64(uint64x2_t(a), uint64x2_t(b)));
  store(to + 16, vzip2q_u64(uint64x2_t(a), uint64x2_t(b)));
}

FP8KIT_INLINE void store_float64(char* to, F32 values) {
  store(to, vcvt_f64_f32(vget_low_f32(float32x4_t(values))));
  store(to + 16, vcvt_high_f64_f32(float32x4_t(values)));
}
FP8KIT_INLINE F64 load_widened(const float* from) { return F64(vcvt_f64_f32(vld1_f32(from))); }
FP8KIT_INLINE F32 load_float16(const char* from) {
  return F32(vcvt_f32_f16(load<float16x4_t>(from)));
}
FP8KIT_INLINE void store_float16(char* to, F32 values) {
  store(to, vcvt_f16_f32(float32x4_t(values)));
}

}  // namespace fp8kit::core::neon

namespace fp8kit::detail {

using core::neon::U64;

template <>
FP8KIT_INLINE U64 multiply_low_words(U64 a, U64 b) {
  return U64(vmull_u32(vmovn_u64(uint64x2_t(a)), vmovn_u64(uint64x2_t(b))));
}

}  // namespace fp8kit::detail

#include "../kernels/all.hpp"
