// The lane types of an instruction set whose registers hold FP8KIT_VECTOR_BYTES.
//
// Each set adds the operations of `portable.cpp`, and these for `ByteRounder`:
//   halves(a, b)            the lanes of a and then b, split in two
//   sign_bytes(a, b)        a byte with the sign of each of those lanes
//   subtract_or_zero(a, b)  unsigned saturating subtraction
//   shift_left(a, counts)   by less than 8
// The first two may shuffle their results, in a way that `in_order` undoes for 16-bit lanes that
// were loaded, and `in_order_twice` for those that came from `halves` themselves.
//
// And these for `Halves`:
//   load_int8(from)         bytes, extended with their signs to 16 bits
//   widen_first_halves(a)   float32 from the float16 in the first half of the lanes
//   widen_last_halves(a)    the same for the rest
//
// And these for integer products. A part is 16 bytes of a vector.
//   load_parts(address)     part i from `address(i)`
//   repeat_part(from)       the same bytes in every part
//   look_up(table, index)   bytes of the same part of the table, or 0 where the index is 128
//   zip_words(a, b, both)   within each part, the 32-bit words of a and b in turn
//   unzip_words(a, b, both) the even words of a and then b, and the odd ones. Lane i has the pair
//                           numbered `group_of_lane(i)`.
//   round_to_integers(a)    to nearest
//   add_byte_products(sums, weights, digits)   adds each lane's four products, up to four times.
//                           Digits are signed bytes, and weights have `weight_bias` added.
//   shifted_sums<bits>(sums)                   those sums in 32 bits, times 2^bits
#pragma once

#include "../kernels/memory.hpp"

namespace fp8kit::core::FP8KIT_ISA {

constexpr int registers = FP8KIT_VECTOR_BYTES == 32 ? 16 : 32;  // for vectors

using U8 = std::uint8_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using U16 = std::uint16_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using U32 = std::uint32_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using U64 = std::uint64_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using I32 = std::int32_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using F32 = float __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using F64 = double __attribute__((vector_size(FP8KIT_VECTOR_BYTES)));
using Comparison = decltype(U8{} < U8{1});

template <class V>
struct Split {
  V kept, dropped;  // the high and the low halves of wider lanes
};

FP8KIT_INLINE F32 to_float(U32 integers) { return __builtin_convertvector(I32(integers), F32); }
FP8KIT_INLINE U32 truncate(F32 values) { return U32(__builtin_convertvector(values, I32)); }

using HalfF32 = float __attribute__((vector_size(FP8KIT_VECTOR_BYTES / 2)));
using HalfU32 = std::uint32_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES / 2)));
using QuarterU16 = std::uint16_t __attribute__((vector_size(FP8KIT_VECTOR_BYTES / 4)));

FP8KIT_INLINE void store_narrowed(float* to, F64 values) {
  store(to, __builtin_convertvector(values, HalfF32));
}
FP8KIT_INLINE void store_uint32(char* to, U32 lanes) { store(to, lanes); }
FP8KIT_INLINE void store_uint32(char* to, U64 lanes) {
  store(to, __builtin_convertvector(lanes, HalfU32));
}
FP8KIT_INLINE void store_uint16(char* to, U64 lanes) {
  store(to, __builtin_convertvector(lanes, QuarterU16));
}

}  // namespace fp8kit::core::FP8KIT_ISA
