// Codes to floats, multiplied by their scales on the way where there are any.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// A shortcut for the finite codes of formats that lie well inside float32's normal range.
class FiniteDecoder {
 public:
  FP8KIT_INLINE explicit FiniteDecoder(const Format& format)
      : applies_(format.zero && format.bias < 127),
        magnitude_mask_(all(0xff & ~format.sign_code())),
        max_code_(all(format.max_code())),
        lone_nan_(all(format.nan == Nan::negative_zero ? format.sign_code() : 256)),
        shift_(all(23 - format.mantissa_bits)),
        sign_shift_(all(31 - format.exponent_bits - format.mantissa_bits)),
        rebias_(all(std::uint32_t(127 - format.bias) << 23)),
        smallest_normal_(as<F32>(rebias_ + Float32::one)) {}

  FP8KIT_INLINE bool takes(U32 codes) const {
    return applies_ && !any_above(U32(codes & magnitude_mask_), max_code_) &&
           !any_equal(codes, lone_nan_);
  }

  FP8KIT_INLINE F32 operator()(U32 codes) const {
    // Read every code as normal. A subnormal's true value is then 2 * normal - smallest_normal,
    // which is the smaller of the two for subnormals alone.
    const F32 normal = as<F32>(((codes & magnitude_mask_) << shift_) + rebias_);
    const U32 magnitude = lesser(as<U32>(normal + normal - smallest_normal_), as<U32>(normal));
    return as<F32>(magnitude | ((codes << sign_shift_) & ~Float32::magnitude_mask));
  }

 private:
  bool applies_;
  U32 magnitude_mask_, max_code_, lone_nan_, shift_, sign_shift_, rebias_;
  F32 smallest_normal_;
};

// A product of finite factors stays inside the type, and every NaN is the positive quiet one.
template <Type type>
FP8KIT_INLINE F32 multiply(F32 values, F32 scales) {
  const U32 max = all(type == Type::float16    ? as<std::uint32_t>(65504.0f)
                      : type == Type::bfloat16 ? float32_max & 0xffff0000
                                               : float32_max);
  const F32 product = values * scales;
  const U32 magnitude = magnitude_of(product);
  if (__builtin_expect(!any_above(magnitude, max), 1)) return product;
  const U32 larger_factor = greater(magnitude_of(values), magnitude_of(scales));
  const U32 clamped = larger_factor > float32_max ? magnitude : lesser(magnitude, max);
  return as<F32>(magnitude > Float32::infinity ? all(Float32::quiet_nan)
                                               : clamped | sign_of(product));
}

template <Type type, bool multiplied>
unsigned decode_vectors(const Format& shared_format, const DecodeRun& whole) {
  const Format format = shared_format;  // local copies, which the stores below cannot alias
  const DecodeRun run = whole;
  const FiniteDecoder finite(format);
  unsigned findings = 0;
  for (Count at = 0; at < run.count; at += lanes) {
    const U32 codes = load_uint8(run.codes + at);
    F32 values;
    if (__builtin_expect(finite.takes(codes), 1)) {
      values = finite(codes);
    } else {
      if (any_above(codes, all(format.last_code()))) findings = found_bad_code;
      values = as<F32>(decode_lanes(codes, format));
    }
    if constexpr (multiplied) values = multiply<type>(values, load<F32>(run.factors + at));
    store_floats<type>(run.target + at * size_of(type), values);
  }
  return findings;
}

inline unsigned decode(const Format& format, const DecodeRun& run) {
  const auto loop_for = [&](auto type) {
    return run.factors ? decode_vectors<type.value, true> : decode_vectors<type.value, false>;
  };
  const auto loop = run.type == Type::float64 ? loop_for(Known<Type::float64>{})
                                              : with_float_type(run.type, loop_for);
  DecodeRun part = run;
  const Count rest = run.count % lanes, done = run.count - rest;
  part.count = done;
  unsigned findings = done ? loop(format, part) : 0;
  if (rest) {
    char codes[lanes] = {}, target[lanes * 8];
    std::memcpy(codes, run.codes + done, rest);
    const float* factors = run.factors ? run.factors + done : nullptr;
    findings |= loop(format, {codes, factors, target, run.type, lanes});
    std::memcpy(run.target + done * size_of(run.type), target, rest * size_of(run.type));
  }
  return findings;
}

}  // namespace fp8kit::core::FP8KIT_ISA
