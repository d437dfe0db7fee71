// Codes to floats, multiplied by their scales on the way where there are any.
#pragma once

#include "halves.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// The values of finite codes: their fields are moved to their places in a float of the layout
// `Target`, and the difference in bias is added. V has that float's bits, and F its values.
template <class Target, class V, class F>
class Rebiased {
  using Word = typename Target::Bits;

 public:
  FP8KIT_INLINE explicit Rebiased(const Format& format)
      : magnitude_mask_(splat<V>(Word(format.magnitudes() - 1))),
        shift_(splat<V>(Word(Target::fraction_bits - format.mantissa_bits))),
        sign_shift_(
            splat<V>(Word(Target::width - 1 - format.exponent_bits - format.mantissa_bits))),
        rebias_(splat<V>(Word(Word(Target::bias - format.bias) << Target::fraction_bits))),
        // With the target's own bias, subnormals need no correction.
        smallest_normal_(format.bias == Target::bias ? F{}
                                                     : as<F>(V(rebias_ + Target::implicit_bit))) {}

  // Reads every code as normal. A subnormal's true value is then 2 * normal - smallest_normal,
  // which is the smaller of the two for subnormals alone.
  FP8KIT_INLINE F operator()(V codes) const {
    const V magnitude = codes & magnitude_mask_;
    const F normal = as<F>(V((magnitude << shift_) + rebias_));
    const V bits = lesser(as<V>(normal + normal - smallest_normal_), as<V>(normal));
    return as<F>(V(bits | (codes ^ magnitude) << sign_shift_));
  }

 private:
  V magnitude_mask_, shift_, sign_shift_, rebias_;
  F smallest_normal_;
};

// A shortcut decodes `step` finite codes, and calls `use(index, values)` with each vector of them.
struct RebiasedBytes : Rebiased<Float32, U32, F32> {
  using Rebiased::Rebiased;
  static constexpr Count step = lanes;

  // The format's normal values must be normal in float32 too.
  FP8KIT_INLINE static bool takes(const Format& format) {
    return format.zero && format.subnormals && format.bias > -127 && format.bias <= 127;
  }

  template <class Use>
  FP8KIT_INLINE void operator()(const char* from, Use use) const {
    use(0, Rebiased::operator()(load_uint8(from)));
  }
};

#ifdef FP8KIT_VECTOR_BYTES
struct ThroughHalves : Halves {
  using Halves::Halves;

  template <class Use>
  FP8KIT_INLINE void operator()(const char* from, Use use) const {
    Halves::operator()(from, [&](Count at, F32 values) FP8KIT_LAMBDA { use(at, values * gain); });
  }
};
#endif

// A decoder is called as a shortcut is, but takes any bytes and returns `Found` bits.
template <class Shortcut>
class ArithmeticDecoder {
 public:
  static constexpr Count step = sizeof(U8), size = 1;

  FP8KIT_INLINE explicit ArithmeticDecoder(const Format& format)
      : format_(format),
        shortcut_(format),
        byte_mask_(bytes(0xff & ~format.sign_code())),
        first_special_(bytes(Shortcut::takes(format) ? format.max_code() + 1 : 0)),
        nan_code_(bytes(format.nan == Nan::none ? 255 : format.nan_code())) {}

  template <class Use>
  FP8KIT_INLINE unsigned operator()(const char* from, Use use) const {
    const U8 group = load<U8>(from);
    const U8 checked = group == nan_code_ ? first_special_ : U8(group & byte_mask_);
    unsigned findings = 0;
    if (__builtin_expect(any(checked >= first_special_), 0)) {
      for (Count at = 0; at < step; at += lanes) {
        const U32 codes = load_uint8(from + at);
        if (any_above(codes, all(format_.last_code()))) findings = found_bad_code;
        use(at, as<F32>(decode_lanes(codes, format_)));
      }
      return findings;
    }
#pragma GCC unroll 4
    for (Count at = 0; at < step; at += Shortcut::step)
      shortcut_(from + at, [&](Count part, F32 values) FP8KIT_LAMBDA { use(at + part, values); });
    return findings;
  }

 private:
  Format format_;
  Shortcut shortcut_;
  U8 byte_mask_, first_special_, nan_code_;
};

// For codes of two bytes or four.
template <Count code_size>
class WideDecoder {
 public:
  static constexpr Count step = lanes, size = code_size;

  FP8KIT_INLINE explicit WideDecoder(const Format& format)
      : format_(format),
        shortcut_(format),
        unsigned_mask_(all(~format.sign_code())),
        first_special_(all(RebiasedBytes::takes(format) ? format.max_code() + 1 : 0)),
        last_plain_(first_special_ - 1),
        nan_code_(all(format.nan == Nan::none ? -1 : format.nan_code())) {}

  template <class Use>
  FP8KIT_INLINE unsigned operator()(const char* from, Use use) const {
    const U32 codes = size == 2 ? load_uint16(from) : load<U32>(from);
    const U32 checked = codes == nan_code_ ? first_special_ : U32(codes & unsigned_mask_);
    if (__builtin_expect(!any_above(lesser(checked, first_special_), last_plain_), 1)) {
      use(0, shortcut_(codes));
      return 0;
    }
    use(0, as<F32>(decode_lanes(codes, format_)));
    const U32 excess = codes & std::uint32_t(~format_.last_code());
    return any_above(lesser(excess, all(1)), U32{}) ? unsigned(found_bad_code) : 0;
  }

 private:
  Format format_;
  Rebiased<Float32, U32, F32> shortcut_;
  U32 unsigned_mask_, first_special_, last_plain_, nan_code_;
};

#ifdef FP8KIT_BYTE_LOOKUP
// Looks up the top two bytes of each value, in tables that fit in registers.
class TableDecoder {
 public:
  static constexpr Count step = 4 * lanes, size = 1;

  // Every byte must be a code, and every value a bfloat16.
  FP8KIT_INLINE static bool takes(const Format& format) {
    return format.last_code() == 255 && format.min_exponent() - format.mantissa_bits >= -133;
  }

  FP8KIT_INLINE explicit TableDecoder(const Format& format) {
    static thread_local struct {
      Format format;
      std::uint8_t high[256], low[256];
    } latest;
    if (!(latest.format == format)) {
      latest.format = format;
      for (int code = 0; code < 256; ++code) {
        const std::uint32_t bits = decode_float32(code, format);
        latest.high[code] = bits >> 24;
        latest.low[code] = bits >> 16;
      }
    }
    std::memcpy(high_, latest.high, 256);
    std::memcpy(low_, latest.low, 256);
  }

  template <class Use>
  FP8KIT_INLINE unsigned operator()(const char* from, Use use) const {
    const U32 codes = load<U32>(from);
    const U32 high = look_up_bytes(high_, codes), low = look_up_bytes(low_, codes);
#pragma GCC unroll 4
    for (Count quarter = 0; quarter < 4; ++quarter)
      use(quarter * lanes, as<F32>(join_top_bytes(high, low, quarter)));
    return 0;
  }

 protected:
  U32 high_[4], low_[4];
};
#endif

// A product of finite factors stays inside the type, and every NaN is the positive quiet one.
template <Type type>
struct Multiplier {
  U32 max = all(type == Type::float16    ? as<std::uint32_t>(65504.0f)
                : type == Type::bfloat16 ? float32_max & 0xffff0000
                                         : float32_max);
  U32 magnitude_mask = all(Float32::magnitude_mask);

  FP8KIT_INLINE F32 operator()(F32 values, F32 scales) const {
    const F32 product = values * scales;
    const U32 magnitude = as<U32>(product) & magnitude_mask;
    if (__builtin_expect(!any_above(magnitude, max), 1)) return product;
    const U32 larger_factor = greater(magnitude_of(values), magnitude_of(scales));
    const U32 clamped = larger_factor > float32_max ? magnitude : lesser(magnitude, max);
    return as<F32>(magnitude > Float32::infinity ? all(Float32::quiet_nan)
                                                 : clamped | sign_of(product));
  }
};

template <class Decoder, Type type, bool multiplied>
unsigned decode_groups(const Format& format, const DecodeRun& whole) {
  const DecodeRun run = whole;  // a local copy, which the stores below cannot alias
  const auto decoder = opaque(Decoder(format));
  const auto multiply = opaque(Multiplier<type>());
  unsigned findings = 0;
  for (Count first = 0; first < run.count; first += Decoder::step) {
    const char* const codes = run.codes + first * Decoder::size;
    prefetch<Decoder::step * Decoder::size>(codes, 2048);
    findings |= decoder(codes, [&](Count within, F32 values) FP8KIT_LAMBDA {
      const Count at = first + within;
      if constexpr (multiplied) values = multiply(values, load<F32>(run.factors + at));
#ifdef FP8KIT_STREAMS
      if (type == Type::float32 && run.streamed) return stream(run.target + at * 4, values);
#endif
      store_floats<type>(run.target + at * size_of(type), values);
    });
  }
  return findings;
}

template <class Decoder>
unsigned decode_with(const Format& format, const DecodeRun& run) {
  const auto loop_for = [&](auto type) {
    return run.factors ? decode_groups<Decoder, type.value, Decoder::size == 1>
                       : decode_groups<Decoder, type.value, false>;
  };
  const auto loop = run.type == Type::float64 ? loop_for(Known<Type::float64>{})
                                              : with_float_type(run.type, loop_for);
  const Count size = size_of(run.type);
  unsigned findings = 0;
  const auto decode_part = [&](Count at, Count count) {
    const float* factors = run.factors ? run.factors + at : nullptr;
    const char* const from = run.codes + at * Decoder::size;
    if (count % Decoder::step == 0) {
      char* const target = run.target + at * size;
      const bool streamed = run.streamed && std::uintptr_t(target) % 64 == 0;
      if (count) findings |= loop(format, {from, factors, target, run.type, count, streamed});
      return;
    }
    char codes[Decoder::step * Decoder::size] = {}, target[Decoder::step * 8];
    std::memcpy(codes, from, count * Decoder::size);
    findings |= loop(format, {codes, factors, target, run.type, Decoder::step});
    std::memcpy(run.target + at * size, target, count * size);
  };
  // A store that straddles two cache lines costs two, so a long run first gets to a boundary.
  const Count to_boundary = -std::uintptr_t(run.target) % sizeof(U32) / size;
  const Count head = run.count < 8192 ? 0 : to_boundary % Decoder::step;
  const Count tail = (run.count - head) % Decoder::step;
  decode_part(0, head);
  decode_part(head, run.count - head - tail);
  decode_part(run.count - tail, tail);
  return findings;
}

inline unsigned decode(const Format& format, const DecodeRun& run) {
  if (format.code_size() == 2) return decode_with<WideDecoder<2>>(format, run);
  if (format.code_size() == 4) return decode_with<WideDecoder<4>>(format, run);
#ifdef FP8KIT_BYTE_LOOKUP
  // Short runs would not repay building the tables.
  if (run.count >= 256 && TableDecoder::takes(format))
    return decode_with<TableDecoder>(format, run);
#endif
#ifdef FP8KIT_VECTOR_BYTES
  if (Halves::takes(format)) return decode_with<ArithmeticDecoder<ThroughHalves>>(format, run);
#endif
  return decode_with<ArithmeticDecoder<RebiasedBytes>>(format, run);
}

}  // namespace fp8kit::core::FP8KIT_ISA
