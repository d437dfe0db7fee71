// Converts `count` elements from a source type to a target type, four in each invocation.
// The portable form also avoids what WebGPU lacks: push constants and extended multiplication.

#if NATIVE
#extension GL_EXT_float_e4m3 : require
#extension GL_EXT_float_e5m2 : require
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_EXT_spirv_intrinsics : require
// SignedZeroInfNanPreserve. Without it, a driver may assume that there is no -0, Inf or NaN.
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, FLOAT_WIDTH);
#if FLOAT16
// DenormPreserve, since e5m2's subnormals are float16's.
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4464], 4459, 16);
#endif
#endif

layout(local_size_x = 64) in;

// Elements are packed into words, the first in the lowest bits.
layout(std430, set = 0, binding = 0) readonly buffer Source { uint source[]; };
layout(std430, set = 0, binding = 1) buffer Target { uint target[]; };
layout(std140, set = 0, binding = 2) uniform Parameters {
  uvec2 seed;  // the low word first
  uvec2 offset;
  uint count;
};

// Random bits

// The high and the low word of a product.
uvec2 multiply(uint a, uint b) {
  uint low = (a & 0xFFFFu) * (b & 0xFFFFu);
  uint left = (a >> 16) * (b & 0xFFFFu) + (low >> 16);
  uint right = (a & 0xFFFFu) * (b >> 16) + (left & 0xFFFFu);
  return uvec2((a >> 16) * (b >> 16) + (left >> 16) + (right >> 16), a * b);
}

// Philox4x32-10 of the counter `offset / 8 + block`.
uvec4 philox(uint block) {
  uint low = (offset.x >> 3 | offset.y << 29) + block;
  uvec4 state = uvec4(low, (offset.y >> 3) + uint(low < block), 0u, 0u);
  for (uint i = 0u; i < 10u; i++) {
    uvec2 key = seed + i * uvec2(0x9E3779B9u, 0xBB67AE85u);
    uvec2 a = multiply(0xD2511F53u, state.x);
    uvec2 b = multiply(0xCD9E8D57u, state.z);
    state = uvec4(b.x ^ state.y ^ key.x, b.y, a.x ^ state.w ^ key.y, a.y);
  }
  return state;
}

// 16 bits for each of the four elements from `first` on. They may span two counters.
uvec4 random_bits(uint first) {
  uint place = (first & 7u) + (offset.x & 7u);
  uvec4 words = philox((first >> 3) + (place >> 3));
  uvec4 result;
  for (uint i = 0u; i < 4u; i++, place++) {
    if (i > 0u && (place & 7u) == 0u) words = philox((first >> 3) + (place >> 3));
    result[i] = words[place >> 1 & 3u] >> 16u * (place & 1u) & 0xFFFFu;
  }
  return result;
}

// Rounding

// A finite magnitude is `significand * 2^(exponent - SOURCE_MANTISSA_BITS)`.
void split(uint magnitude, out uint significand, out int exponent) {
  int field = max(int(magnitude >> SOURCE_MANTISSA_BITS), SOURCE_ZERO);
  significand = uint(int(magnitude) - (field - 1) * (1 << SOURCE_MANTISSA_BITS));
  exponent = field - SOURCE_ZERO + SOURCE_MIN_EXPONENT;
}

// What a right shift by `drop` discards, in units of 2^-32. It is 0 only if nothing is lost.
uint discarded(uint significand, int drop) {
  if (drop == 0 || significand == 0u) return 0u;
  return drop <= 32 ? significand << 32 - drop : significand >> min(drop - 32, 31) | 1u;
}

// Whether a magnitude that lies `fraction` above the code `below` takes the next one.
bool rounds_up(uint fraction, uint below, bool negative, uint random) {
#if TARGET_ROUNDING == NEAREST_EVEN
  return fraction > 0x80000000u - (TARGET_ZERO != 0 ? below & 1u : 1u);
#elif TARGET_ROUNDING == NEAREST_AWAY
  return fraction >= 0x80000000u;
#elif TARGET_ROUNDING == TOWARD_ZERO
  return false;
#elif TARGET_ROUNDING == STOCHASTIC
  return (fraction >> 16) + random >= 0x10000u;
#elif TARGET_ROUNDING == TO_ODD
  return fraction != 0u && (below & 1u) == 0u;
#elif TARGET_ROUNDING == TOWARD_POSITIVE || TARGET_ROUNDING == TOWARD_NEGATIVE
  return fraction != 0u && negative == (TARGET_ROUNDING == TOWARD_NEGATIVE);
#else
#error unknown rounding
#endif
}

#if NATIVE

// Rounds to a value of the target, as if its exponent went on, and keeps the source's type. That
// leaves the extension nothing to round: only overflow, NaN and the encoding.
uint round_in_place(uint bits, uint random) {
  uint magnitude = bits & SOURCE_MAGNITUDE_MASK;
  if (magnitude > SOURCE_MAX_CODE) return bits;
  uint significand;
  int exponent;
  split(magnitude, significand, exponent);
  int drop = SOURCE_MANTISSA_BITS - TARGET_MANTISSA_BITS + max(TARGET_MIN_EXPONENT - exponent, 0);
  uint up = uint(rounds_up(discarded(significand, drop), 0u, false, random));
  uint sign_bit = bits & SOURCE_SIGN_CODE;
  if (drop <= SOURCE_MANTISSA_BITS) return ((magnitude >> drop) + up) << drop | sign_bit;
  // The neighbours are zero and the target's smallest value.
  int field = TARGET_MIN_EXPONENT - TARGET_MANTISSA_BITS - SOURCE_MIN_EXPONENT + 1;
  return up * uint(field) << SOURCE_MANTISSA_BITS | sign_bit;
}

uvec4 convert(uvec4 bits, uvec4 random) {
#if TARGET_ROUNDING == STOCHASTIC
  for (uint i = 0u; i < 4u; i++) bits[i] = round_in_place(bits[i], random[i]);
#endif
  TARGET_VECTOR result;
#if SATURATE
  saturatedConvertEXT(result, SOURCE_FROM_BITS(bits));
#else
  result = TARGET_VECTOR(SOURCE_FROM_BITS(bits));
#endif
  return uvec4(TARGET_TO_BITS(result));
}

#else

// The target's code of a finite magnitude other than zero, as if its exponent went on.
uint round_magnitude(uint magnitude, bool negative, uint random) {
  uint significand;
  int exponent;
  split(magnitude, significand, exponent);
  int top = findMSB(int(significand));
  significand <<= 23 - top;
  exponent += top - SOURCE_MANTISSA_BITS;

  int binade = exponent - TARGET_MIN_EXPONENT;
  if (TARGET_ZERO == 0 && binade < 0) return 0u;
  if (TARGET_SUBNORMALS == 0 && binade < 0) {  // between zero and the smallest normal value
    bool up = rounds_up(discarded(significand, 23 - binade), 0u, negative, random);
    return uint(up) << TARGET_MANTISSA_BITS;
  }
  int drop = 23 - TARGET_MANTISSA_BITS - min(binade, 0);
  uint below = (uint(max(binade, 0) + TARGET_ZERO - 1) << TARGET_MANTISSA_BITS) +
               (significand >> min(drop, 31));
  return below + uint(rounds_up(discarded(significand, drop), below, negative, random));
}

uint convert_one(uint bits, uint random) {
  uint magnitude = bits & SOURCE_MAGNITUDE_MASK;
  bool negative = (bits & SOURCE_SIGN_CODE) != 0u;
  bool is_infinite = SOURCE_INFINITY != 0 && magnitude == SOURCE_MAX_CODE + 1u;
  bool is_zero = SOURCE_ZERO != 0 &&
                 magnitude >> (SOURCE_SUBNORMALS != 0 ? 0 : SOURCE_MANTISSA_BITS) == 0u;
  bool is_nan = (magnitude > SOURCE_MAX_CODE && !is_infinite) ||
                (SOURCE_LONE_NAN != 0 && bits == SOURCE_SIGN_CODE) ||
                bits > (SOURCE_SIGN_CODE | SOURCE_MAGNITUDE_MASK);
  if (is_nan) return TARGET_NAN_CODE | (negative ? TARGET_NAN_SIGN : 0u);
  if (SOURCE_LONE_NAN != 0 && is_zero) negative = false;

  uint code = is_zero ? 0u : round_magnitude(magnitude, negative, random);
  bool is_below = TARGET_ZERO != 0 ? negative && code != 0u : negative || is_zero;
  if (TARGET_SIGN_CODE == 0u && (is_below || (negative && is_infinite))) {
    return is_infinite ? TARGET_MINUS_INFINITY_CODE : TARGET_BELOW_CODE;
  }
  uint overflow_code = negative ? TARGET_NEGATIVE_OVERFLOW_CODE : TARGET_OVERFLOW_CODE;
  if (code > TARGET_MAX_CODE) code = overflow_code;
  if (is_infinite) code = TARGET_INFINITY_CODE;
  return negative && (code != 0u || TARGET_SIGNS_ZERO != 0) ? code | TARGET_SIGN_CODE : code;
}

uvec4 convert(uvec4 bits, uvec4 random) {
  for (uint i = 0u; i < 4u; i++) bits[i] = convert_one(bits[i], random[i]);
  return bits;
}

#endif

// Memory

uint load(uint index) {
  const uint in_word = 32u / SOURCE_WIDTH;
  return source[index / in_word] >> index % in_word * SOURCE_WIDTH & ~0u >> 32 - SOURCE_WIDTH;
}

// Writes the `size` elements from `first` on, and keeps the rest of a partial word.
void store(uint first, uint size, uvec4 elements) {
  const uint in_word = 32u / TARGET_WIDTH;
  for (uint start = 0u; start < 4u; start += in_word) {
    if (start >= size) break;
    uint word = 0u;
    for (uint i = 0u; i < in_word; i++) word |= elements[start + i] << i * TARGET_WIDTH;
    uint index = (first + start) / in_word;
    if (size - start < in_word) {
      uint kept = ~0u << (size - start) * TARGET_WIDTH;
      word = word & ~kept | target[index] & kept;
    }
    target[index] = word;
  }
}

void main() {
  uint quads = count / 4u + uint(count % 4u != 0u);
  uint stride = gl_NumWorkGroups.x * gl_WorkGroupSize.x;
  for (uint quad = gl_GlobalInvocationID.x; quad < quads; quad += stride) {
    uint first = 4u * quad;
    uint size = min(count - first, 4u);
    uvec4 bits;
    for (uint i = 0u; i < 4u; i++) bits[i] = load(first + min(i, size - 1u));
#if TARGET_ROUNDING == STOCHASTIC
    store(first, size, convert(bits, random_bits(first)));
#else
    store(first, size, convert(bits, uvec4(0u)));
#endif
  }
}
