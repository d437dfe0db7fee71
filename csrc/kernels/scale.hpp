// Block maxima, the scales that follow from them, and each element's scale.
//
// Magnitudes are compared as integers, which puts Inf and NaN above every finite value.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// Loads fewer elements than a vector holds, with zeros after them.
FP8KIT_INLINE const char* padded(char (&buffer)[sizeof(U32)], const char* from, Count bytes) {
  store(buffer, U32{});
  return static_cast<char*>(std::memcpy(buffer, from, bytes));
}

// Lanes whose maximum is the largest of `count` magnitudes.
template <Type type>
FP8KIT_INLINE U32 fold(const char* source, Count count) {
  constexpr Count size = size_of(type);
  char buffer[sizeof(U32)];
  if (count < lanes) return magnitude_of(load_floats<type>(padded(buffer, source, count * size)));
  U32 max = magnitude_of(load_floats<type>(source + (count - lanes) * size));
  Count at = 0;
  for (; at + 8 * lanes <= count; at += 8 * lanes) {  // a long run is limited by memory
    prefetch<8 * lanes * size>(source + at * size, 4096);
    U32 most = {};
    FP8KIT_UNROLLED(Count part = 0; part < 8 * lanes; part += lanes)
    most = greater(most, magnitude_of(load_floats<type>(source + (at + part) * size)));
    max = greater(max, most);
  }
  for (; at < count - lanes; at += lanes)
    max = greater(max, magnitude_of(load_floats<type>(source + at * size)));
  return max;
}

// Reduces vectors side by side: `count` of them leave `lanes / count` lanes each, in order. That
// takes three operations a block, whatever the vector's width.
template <Count count>
FP8KIT_INLINE U32 reduce_together(const U32* folded) {
  if constexpr (count == 1) {
    return *folded;
  } else {
    return max_of_pairs(reduce_together<count / 2>(folded),
                        reduce_together<count / 2>(folded + count / 2));
  }
}

template <Type type>
void measure_blocks(const char* source, Count count, Count block, std::uint32_t* amax) {
  constexpr Count size = size_of(type);
  const auto raise = [&](Count at, U32 max) {
    store(amax + at, greater(load<U32>(amax + at), max));
  };
  if (block == 1) {
    for (Count at = 0; at < count; at += lanes)
      raise(at, fold<type>(source + at * size, lesser(lanes, count - at)));
    return;
  }
  for (Count first = 0; first * block < count; first += lanes) {
    U32 folded[lanes];
    for (Count lane = 0, at = first * block; lane < lanes; ++lane, at += block)
      folded[lane] = at < count ? fold<type>(source + at * size, lesser(block, count - at)) : U32{};
    raise(first, reduce_together<lanes>(folded));
  }
}

inline void measure(const char* source, Type type, Count count, Count block, std::uint32_t* amax) {
  with_float_type(type,
                  [&](auto known) { measure_blocks<known.value>(source, count, block, amax); });
}

// The bits of positive floats with subnormals normalised, so that the exponent can be below 1.
FP8KIT_INLINE I32 normalised(U32 bits) {
  return as<I32>(bits < Float32::implicit_bit ? as<U32>(to_float(bits)) - (149 << 23) : bits);
}

FP8KIT_INLINE U32 power_of_two_scales(const Scaling& scaling, U32 amax) {
  const I32 value = normalised(amax), max = normalised(all(scaling.max));
  I32 code = (value >> 23) - (max >> 23) + 127;
  if (scaling.rule == ScaleRule::ceil)
    code = (value & 0x7fffff) > (max & 0x7fffff) ? code + 1 : code;
  const U32 finite = as<U32>(lesser(greater(code, I32{}), splat<I32>(254)));
  return amax > float32_max ? all(255) : amax == 0 ? all(127) : finite;
}

// The least values of the type that are not below `scales`, inside its positive finite range.
FP8KIT_INLINE U32 round_up(Type type, U32 scales) {
  if (type == Type::float32) return scales;
  if (type == Type::bfloat16) return lesser(U32(scales + 0xffff), all(float32_max)) & 0xffff0000;
  const F32 nearest = as<F32>(scales) + 0.5f - 0.5f;  // 0.5's last place is float16's smallest
  const U32 subnormal = as<U32>(as<U32>(nearest) < scales ? nearest + 0x1p-24f : nearest);
  const U32 normal = lesser(U32((scales + 0x1fff) & ~0x1fffu), all(as<std::uint32_t>(65504.0f)));
  return scales < as<std::uint32_t>(0x1p-14f) ? subnormal : normal;
}

FP8KIT_INLINE F32 float_scales(const Scaling& scaling, U32 amax) {
  const U32 quotient = as<U32>(as<F32>(amax) / as<F32>(all(scaling.max)));
  const U32 finite = round_up(scaling.type.element,
                              lesser(greater(quotient, all(scaling.least)), all(float32_max)));
  const U32 one = all(as<std::uint32_t>(1.0f));
  return as<F32>(amax > float32_max ? all(Float32::quiet_nan) : amax == 0 ? one : finite);
}

// Codes among the normal values of a small float, under a tensor scale.
FP8KIT_INLINE U32 coded_scales(const Scaling& scaling, U32 amax) {
  const Format& format = scaling.type.format;
  const std::uint32_t cut = 23 - format.mantissa_bits, rebias = std::uint32_t(127 - format.bias)
                                                                << 23;
  const U32 top =
      lesser(as<U32>(as<F32>(all(scaling.max)) * scaling.type.factor), all(float32_max));
  const U32 quotient = as<U32>(as<F32>(amax) / as<F32>(top));
  const U32 inside = lesser(greater(quotient, all(rebias + Float32::implicit_bit)),
                            all(rebias + (std::uint32_t(format.max_code()) << cut)));
  const U32 step = scaling.rule == ScaleRule::nearest
                       ? (inside >> cut & 1) + ((1u << (cut - 1)) - 1)
                       : all((1u << cut) - 1);
  const U32 code = ((amax == 0 ? all(127 << 23) : inside + step) - rebias) >> cut;
  return amax > float32_max ? all(format.nan_code()) : code;
}

inline void choose_scales(const Scaling& scaling, const std::uint32_t* amax, Count count,
                          char* scales) {
  const Count size = scaling.type.size();
  for (Count at = 0; at < count; at += lanes) {
    char last[sizeof(U32)];
    char* const to = at + lanes <= count ? scales + at * size : last;
    const U32 maxima = load<U32>(amax + at);
    if (scaling.type.powers_of_two) {
      store_uint8(to, power_of_two_scales(scaling, maxima));
    } else if (scaling.type.element == Type::code) {
      store_uint8(to, coded_scales(scaling, maxima));
    } else {
      const F32 values = float_scales(scaling, maxima);
      with_float_type(scaling.type.element,
                      [&](auto known) { store_floats<known.value>(to, values); });
    }
    if (to == last) std::memcpy(scales + at * size, last, (count - at) * size);
  }
}

// Each code's value times the tensor scale. A finite product stays finite.
FP8KIT_INLINE F32 decode_scales(U32 codes, const ScaleType& type) {
  const Format& format = type.format;
  const std::uint32_t least = 1u << format.mantissa_bits, rebias = std::uint32_t(127 - format.bias)
                                                                   << 23;
  const bool all_normal = !any_above(U32((codes - least) & 0xff), all(format.max_code() - least));
  const F32 values = as<F32>(all_normal ? (codes << (23 - format.mantissa_bits)) + rebias
                                        : decode_lanes(codes, format));
  const F32 product = values * type.factor;
  if (!any_above(magnitude_of(product), all(float32_max))) return product;
  const U32 larger = greater(magnitude_of(values), magnitude_of(every(type.factor)));
  return larger > float32_max
             ? product
             : as<F32>(lesser(magnitude_of(product), all(float32_max)) | sign_of(product));
}

// Both ends of e8m0fnu, 2^-127 and NaN, are the top fraction bit beside their exponent field.
FP8KIT_INLINE F32 decode_powers_of_two(U32 codes) {
  return as<F32>(U32(codes - 1) >= 254 ? codes << 23 | Float32::implicit_bit >> 1 : codes << 23);
}

// The first `count` scales, or a vector of them if there are more.
FP8KIT_INLINE F32 load_scales(const char* from, const ScaleType& type, Count count) {
  char buffer[sizeof(U32)];
  if (count < lanes) from = padded(buffer, from, count * type.size());
  if (type.element != Type::code)
    return with_float_type(type.element,
                           [&](auto known) { return load_floats<known.value>(from); });
  const U32 codes = load_uint8(from);
  return type.powers_of_two ? decode_powers_of_two(codes) : decode_scales(codes, type);
}

// `decode_scales` for whole vectors. Returns `count`, or 0 if a code is not positive and normal.
FP8KIT_INLINE Count decode_normal_scales(const char* from, const ScaleType& type, Count count,
                                         float* to) {
  const Format& format = type.format;
  const U32 least = all(1u << format.mantissa_bits), shift = all(23 - format.mantissa_bits);
  const U32 smallest_normal = all(std::uint32_t(128 - format.bias) << 23);
  const F32 factor = every(type.factor);
  U32 highest = {}, largest = {};
  for (Count at = 0; at < count; at += lanes) {
    const U32 above = load_uint8(from + at) - least;
    const F32 product = as<F32>(U32((above << shift) + smallest_normal)) * factor;
    highest = greater(highest, above), largest = greater(largest, as<U32>(product));
    store(to + at, product);
  }
  const bool is_unusual = any_above(lesser(highest, all(256)), U32(format.max_code() - least)) ||
                          any_above(U32(largest >> 1), all(float32_max >> 1));
  return is_unusual ? 0 : count;
}

inline void spread(const char* scales, ScaleType type, Count phase, Count block, Count count,
                   float* each) {
  const Count blocks = (phase + count - 1) / block + 1;
  Count first = 0, start = 0, end = block - phase;
  // A product of a few rows spends a good part of its time on coded scales, so they get bare loops.
  if (block == 1 && type.powers_of_two)
    for (; first + lanes <= blocks; first += lanes)
      store(each + first, decode_powers_of_two(load_uint8(scales + first)));
  if (block == 1 && type.element == Type::code && !type.powers_of_two)
    first = decode_normal_scales(scales, type, blocks / lanes * lanes, each);
  for (; first < blocks; first += lanes) {
    const F32 vector = load_scales(scales + first * type.size(), type, blocks - first);
    if (block == 1) {
      store(each + first, vector);
      continue;
    }
    std::uint32_t values[lanes];
    store(values, vector);
    for (Count lane = 0; lane < lanes && start < count; ++lane, start = end, end += block) {
      // The last store may run over into the next block, which then overwrites it.
      const U32 value = all(values[lane]);
      for (Count at = start; at < lesser(end, count); at += lanes) store(each + at, value);
    }
  }
}

}  // namespace fp8kit::core::FP8KIT_ISA
