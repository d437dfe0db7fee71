// Rounding a float's bits to a code.
#pragma once

#include "format.hpp"

namespace fp8kit::detail {

// Every rounding is "go up when the dropped bits exceed a threshold". They differ in what the
// threshold depends on: nothing, the sign, the lower code's parity, or the random bits.
enum class Threshold { constant, by_sign, by_parity, random };

// Which neighbour a magnitude takes. Inward is toward zero, and never overflows.
enum class Direction { nearest, inward, outward };

// All that the encoders know about a rounding.
struct RoundingRule {
  Threshold kind;
  Direction positive = Direction::nearest, negative = positive;
  bool ties_to_even = false;
};

// There is no default case, so that the compiler reports a rounding that has no rule.
FP8KIT_INLINE RoundingRule rule_of(Rounding rounding) {
  using D = Direction;
  switch (rounding) {
    case Rounding::nearest_even: return {Threshold::constant, D::nearest, D::nearest, true};
    case Rounding::nearest_away: return {Threshold::constant};
    case Rounding::toward_zero: return {Threshold::constant, D::inward};
    case Rounding::toward_positive: return {Threshold::by_sign, D::outward, D::inward};
    case Rounding::toward_negative: return {Threshold::by_sign, D::inward, D::outward};
    case Rounding::stochastic: return {Threshold::random};
    case Rounding::to_odd: return {Threshold::by_parity};
  }
#if !defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__) && !defined(__SYCL_DEVICE_ONLY__)
  __builtin_trap();  // on the host only, since not every device compiler has it
#endif
  return {};
}

// An Encoder needs the format's normal values to be normal in the source too, and the source to
// have more bits than the format: one, or the 16 that meet the random ones. Float64 always does.
template <class Source>
FP8KIT_INLINE constexpr bool spans(const Cast& cast) {
  const int spare_bits = cast.rounding == Rounding::stochastic ? 16 : 1;
  return cast.format.min_exponent() + Source::bias >= 1 &&
         cast.format.mantissa_bits + spare_bits <= Source::fraction_bits;
}

template <class Source, Threshold kind, class V = typename Source::Bits>
class Encoder {
  using Word = typename Source::Bits;
  static constexpr int fraction_bits = Source::fraction_bits;

 public:
  FP8KIT_INLINE explicit Encoder(const Cast& cast)
      : is_signed_(cast.format.is_signed),
        has_zero_(cast.format.zero),
        has_subnormals_(cast.format.subnormals) {
    const Format& format = cast.format;
    const int normal_exponent = format.min_exponent() + Source::bias;
    normal_exponent_ = all(normal_exponent);
    const int kept_bits = format.mantissa_bits + (kind == Threshold::random ? 16 : 0);
    cut_base_ = all(fraction_bits - kept_bits + normal_exponent);
    mantissa_bits_ = all(format.mantissa_bits);
    const int normal_cut = fraction_bits - format.mantissa_bits;
    normal_cut_ = all(normal_cut);
    dropped_mask_ = all((Word(1) << normal_cut) - 1);

    // A format without zero is rounded as if it had one, below code 0; `finish` takes it away.
    const int phantom = !format.zero;
    phantom_ = all(phantom);
    max_code_ = all(cast.max_code + phantom);
    const RoundingRule rule = rule_of(cast.rounding);
    const bool to_even = rule.ties_to_even && format.zero;
    const Word nearest = Word(Source::magnitude_mask + to_even);
    tie_to_even_ = all(to_even);

    const bool has_nan = format.nan != Nan::none;
    const int nonfinite = format.infinity ? format.max_code() + 1
                          : has_nan       ? format.nan_code()
                                          : cast.max_code;
    // To odd, a value beyond the max stays there if the max is odd.
    const bool stays = kind == Threshold::by_parity && format.max_code() % 2;
    const int overflow = cast.overflow == Overflow::nonfinite && !stays ? nonfinite : cast.max_code;
    for (int negative = 0; negative < 2; ++negative) {
      const Direction direction = negative ? rule.negative : rule.positive;
      const bool inward = direction == Direction::inward, outward = direction == Direction::outward;
      threshold_[negative] = all(inward ? Word(~Word(0)) : outward ? 0 : nearest);
      increment_[negative] = ~threshold_[negative] >> (Source::width - normal_cut);
      overflow_[negative] = all((inward ? cast.max_code : overflow) + phantom);
    }

    sign_code_ = all(format.sign_code());
    unsigned_code_ = all(format.nan == Nan::negative_zero ? 0 : -1);  // takes no sign
    const bool keeps_infinity =
        cast.overflow == Overflow::nonfinite || cast.overflow == Overflow::propagate;
    infinity_code_ = all(keeps_infinity ? nonfinite : cast.max_code);
    nan_code_ = all(format.nan_code());
    nan_sign_ = all(has_nan ? format.sign_code() : 0);

    // What lies below an unsigned format gives NaN or the lowest value.
    const bool marks = cast.overflow == Overflow::nonfinite || cast.overflow == Overflow::infinity;
    const bool rises = format.zero && rule.negative == Direction::inward;
    below_code_ = all(marks && !rises ? format.nan_code() : 0);
    minus_infinity_code_ = all(marks || (keeps_infinity && !format.zero) ? format.nan_code() : 0);
  }

  // `random` holds 16 random bits in each lane, and is read by stochastic rounding alone.
  FP8KIT_INLINE V operator()(V bits, V random = V{}) const {
    return finish(bits, has_subnormals_ ? round(bits, random) : round<false>(bits, random));
  }

  FP8KIT_INLINE V magnitude_of(V bits) const { return bits & magnitude_mask_; }

  // The whole answer for finite values in a signed format with subnormals, so hot loops can often
  // skip `finish`.
  template <bool has_subnormals = true>
  FP8KIT_INLINE V round(V bits, V random) const {
    const V magnitude = magnitude_of(bits);
    const auto positive = bits == magnitude;

    // Rebias so that the code sits just above the cut, and a carry walks into its exponent. Below
    // the normal range this leaves the bare significand, and the cut moves up instead.
    const V exponent = lesser(greater(V(magnitude >> fraction_bits), unit_), normal_exponent_);
    const V aligned = magnitude + implicit_bit_ - (exponent << fraction_bits);
    // Without subnormals, the one step below the normal range is that many bits longer.
    V gap{};
    if constexpr (!has_subnormals)
      gap = magnitude >> fraction_bits < normal_exponent_ ? mantissa_bits_ : gap;
    const V cut = lesser(V(cut_base_ - exponent + gap), last_bit_);

    V code = aligned >> cut;
    V overflow = overflow_[0];
    if constexpr (kind == Threshold::random) {
      code = (code + random) >> 16;
    } else {
      const V dropped = aligned << (width_ - cut);
      if constexpr (kind == Threshold::by_sign) {
        code = dropped > (positive ? threshold_[0] : threshold_[1]) ? code + unit_ : code;
        overflow = positive ? overflow_[0] : overflow_[1];
      } else if constexpr (kind == Threshold::by_parity) {
        code += lesser(dropped, unit_) & ~(code ^ phantom_);
      } else {
        code = (dropped | (code & tie_to_even_)) > threshold_[0] ? code + unit_ : code;
      }
    }
    code <<= gap;
    code = code > max_code_ ? overflow : code;
    const V sign = positive ? V{} : sign_code_;
    return code == unsigned_code_ ? code : code | sign;
  }

  // The source's bits of the value that `round` gives, for a value in the normal range of a format
  // that has mantissa bits. There the cut is fixed, so adding what the threshold lacks makes a
  // carry.
  FP8KIT_INLINE V round_normal(V bits, V random) const {
    if constexpr (kind == Threshold::random) {
      bits += random << (normal_cut_ - 16);
    } else if constexpr (kind == Threshold::by_sign) {
      bits += bits == magnitude_of(bits) ? increment_[0] : increment_[1];
    } else if constexpr (kind == Threshold::by_parity) {
      bits |= (bits & dropped_mask_) + dropped_mask_;
    } else {
      bits += increment_[0] + (bits >> normal_cut_ & tie_to_even_);
    }
    return bits & ~dropped_mask_;
  }

  // Corrects `round` for Inf, NaN and unsigned formats.
  FP8KIT_INLINE V finish(V bits, V code) const {
    const V magnitude = magnitude_of(bits);
    const V sign = bits == magnitude ? V{} : sign_code_;
    if (!has_zero_) code = greater(code, phantom_) - phantom_;
    code = magnitude == Source::infinity ? infinity_code_ | sign : code;
    if (!is_signed_) {
      if (has_zero_) {  // a negative value that rounds to zero gives zero
        code = bits == magnitude ? code : code == 0 ? code : below_code_;
      } else {  // zero wraps around, and joins the negative values
        code = bits - unit_ < magnitude_mask_ ? code : below_code_;
      }
      const Word minus_infinity = Word(~Source::magnitude_mask) | Source::infinity;
      code = bits == minus_infinity ? minus_infinity_code_ : code;
    }
    return magnitude > Source::infinity ? nan_code_ | (sign & nan_sign_) : code;
  }

 private:
  template <class Number>
  FP8KIT_INLINE static V all(Number number) {
    return splat<V>(Word(number));
  }

  // Constants are members too, so that a caller can make the compiler keep them in registers.
  V magnitude_mask_ = all(Source::magnitude_mask), implicit_bit_ = all(Source::implicit_bit);
  V unit_ = all(1), width_ = all(Source::width), last_bit_ = all(Source::width - 1);
  V normal_exponent_, mantissa_bits_, cut_base_, tie_to_even_, max_code_, sign_code_,
      unsigned_code_;
  V normal_cut_, dropped_mask_;
  V threshold_[2], increment_[2], overflow_[2];  // for positive and for negative values
  V phantom_, infinity_code_, nan_code_, nan_sign_, below_code_, minus_infinity_code_;
  bool is_signed_, has_zero_, has_subnormals_;
};

template <class Source>
FP8KIT_INLINE std::uint8_t encode_bits(typename Source::Bits bits, const Cast& cast,
                                       std::uint16_t random) {
  const Threshold kind = rule_of(cast.rounding).kind;
  if (kind == Threshold::constant) return Encoder<Source, Threshold::constant>(cast)(bits);
  if (kind == Threshold::by_sign) return Encoder<Source, Threshold::by_sign>(cast)(bits);
  if (kind == Threshold::by_parity) return Encoder<Source, Threshold::by_parity>(cast)(bits);
  return Encoder<Source, Threshold::random>(cast)(bits, random);
}

// The same value in a layout whose normal range holds all of the source's values.
template <class Source, class Target>
FP8KIT_INLINE typename Target::Bits widen_bits(typename Source::Bits bits) {
  using Word = typename Target::Bits;
  const Word sign = Word(bits >> (Source::width - 1)) << (Target::width - 1);
  Word magnitude = bits & Source::magnitude_mask;
  if (magnitude == 0) return sign;
  Word rebias = (Target::bias - Source::bias) * (magnitude >= Source::infinity ? 2 : 1);
  for (; magnitude < Source::implicit_bit; magnitude <<= 1) --rebias;
  magnitude <<= Target::fraction_bits - Source::fraction_bits;
  return sign | (magnitude + (rebias << Target::fraction_bits));
}

// The code of the float64 that has these bits. NaN gives 0 in a format without one.
FP8KIT_INLINE std::uint8_t encode_float64(std::uint64_t bits, const Cast& cast,
                                          std::uint16_t random = 0) {
  return encode_bits<Float64>(bits, cast, random);
}

// The code of the float32 that has these bits. NaN gives 0 in a format without one.
FP8KIT_INLINE std::uint8_t encode_float32(std::uint32_t bits, const Cast& cast,
                                          std::uint16_t random = 0) {
  if (spans<Float32>(cast)) return encode_bits<Float32>(bits, cast, random);
  return encode_float64(widen_bits<Float32, Float64>(bits), cast, random);
}

}  // namespace fp8kit::detail
