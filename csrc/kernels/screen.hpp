// A quick search for coded scales, which settles every block whose best candidate wins clearly.
//
// A lane is a block, and reciprocals stand in for the divisions of `search.hpp`. With u = 2^-24, a
// quotient then moves by at most 3u of itself. If X is the sum of a block's squares and E a
// candidate's squared error, E moves by at most 6u * sqrt(E * X) + 80u * E, which is below
// u * (X / 2 + 128 * E). A candidate that leads by twice that is the one that `search` would take.
#pragma once

#include "search.hpp"
#include "transpose.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_VECTOR_BYTES
template <Type type, Count length>
void screen_blocks(const Format& format, const ScaleType& whole_kind, const SearchRun& run,
                   Count blocks, bool* settled) {
  const Nearest nearest = opaque(Nearest(format));
  const ScaleType kind = whole_kind;  // a local copy, which stores cannot alias
  const I32 least = splat<I32>(least_candidate(kind)), most = splat<I32>(kind.format.max_code());
  const auto scales_of = [&](U32 codes) FP8KIT_LAMBDA {
    return kind.powers_of_two ? decode_powers_of_two(codes) : decode_scales(codes, kind);
  };
  for (Count first = 0; first + lanes <= blocks; first += lanes) {
    // The blocks after this run come next, and memory is idle until then.
    constexpr Count size = length * size_of(type);
    prefetch<lanes * size>(run.source + first * size, blocks * size);
    float widened[lanes * length];
    for (Count at = 0; at < lanes * length; at += lanes)
      store(widened + at,
            magnitude_of(load_floats<type>(run.source + (first * length + at) * size_of(type))));
    U32 magnitudes[length];
    for (Count at = 0; at < length; at += 4)
      load_transposed([&](int lane) FP8KIT_LAMBDA { return widened + lane * length + at; },
                      magnitudes + at);

    // Errors and squares are in units of the plain scale, so that they cannot overflow.
    const I32 plain = I32(load_uint8(run.scale + first));
    const F32 plain_scale = scales_of(U32(plain)), per_unit = 1.0f / plain_scale;
    F32 squares[2] = {};
    U32 largest = {};
    FP8KIT_UNROLLED(Count at = 0; at < length; ++at) {
      const F32 value = as<F32>(magnitudes[at]) * per_unit;
      squares[at % 2] = multiply_add(value, value, squares[at % 2]);
      largest = greater(largest, magnitudes[at]);
    }
    F32 best = every(__builtin_inff()), second = best;
    I32 best_code = plain;
    for (int tried = 0; tried < count_coded_candidates(kind); tried += 3) {
      I32 codes[3];
      F32 scales[3], reciprocals[3], sums[3] = {};
      FP8KIT_UNROLLED(int i = 0; i < 3; ++i) {
        codes[i] = lesser(greater(I32(plain + code_steps[tried + i]), least), most);
        scales[i] = scales_of(U32(codes[i]));
        reciprocals[i] = 1.0f / scales[i];
      }
      const auto add_errors = [&](auto may_clip) FP8KIT_LAMBDA {
#pragma GCC unroll 2
        for (Count at = 0; at < length; ++at) {
          FP8KIT_UNROLLED(int i = 0; i < 3; ++i) {
            const F32 quotient = as<F32>(magnitudes[at]) * reciprocals[i];
            const F32 error = quotient - nearest.of_moderate<may_clip.value>(quotient);
            sums[i] = multiply_add(error, error, sums[i]);
          }
        }
      };
      const F32 steepest = greater(greater(reciprocals[0], reciprocals[1]), reciprocals[2]);
      nearest.clips(as<F32>(largest) * steepest) ? add_errors(Known<true>{})
                                                 : add_errors(Known<false>{});
      FP8KIT_UNROLLED(int i = 0; i < 3; ++i) {
        // A candidate that the range holds back repeats another.
        const F32 ratio = scales[i] * per_unit;
        const F32 error = codes[i] == plain + code_steps[tried + i] ? sums[i] * (ratio * ratio)
                                                                    : every(__builtin_inff());
        best_code = error < best ? codes[i] : best_code;
        second = lesser(second, greater(best, error));
        best = lesser(best, error);
      }
    }
    const F32 margin = (squares[0] + squares[1] + 256 * second) * 0x1p-24f + 0x1p-100f;
    const auto is_clear =
        (second - best > margin) & (plain_scale > 0x1p-100f) & (plain_scale < 0x1p100f);
    store_uint8(run.scale + first, U32(is_clear ? best_code : plain));
    store_uint8(reinterpret_cast<char*>(settled + first), U32(is_clear & 1));
  }
}
#endif

inline void screen_scales([[maybe_unused]] const Format& format,
                          [[maybe_unused]] const ScaleType& kind,
                          [[maybe_unused]] const SearchRun& run, [[maybe_unused]] Count blocks,
                          [[maybe_unused]] bool* settled) {
#ifdef FP8KIT_VECTOR_BYTES
  // The squares of a format with a vast range could overflow.
  if (kind.element != Type::code || format.exponent_bits > 5 || format.bias < -15) return;
  with_float_type(run.type, [&](auto type) {
    if (run.count == 16) screen_blocks<type.value, 16>(format, kind, run, blocks, settled);
    if (run.count == 32) screen_blocks<type.value, 32>(format, kind, run, blocks, settled);
  });
#endif
}

}  // namespace fp8kit::core::FP8KIT_ISA
