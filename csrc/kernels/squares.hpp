// How far dequantized codes lie from their originals.
#pragma once

#include "readers.hpp"
#include "scale.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// Sums in float32 over whole steps, for which `read(at, use)` gives the dequantized values.
template <Type type, Count step, class Read>
FP8KIT_INLINE Squares narrow_squares(const char* source, Count count, Read read) {
  F32 errors[2] = {}, norms[2] = {};
  for (Count at = 0; at < count; at += step) {
    read(at, [&](Count within, F32 values) FP8KIT_LAMBDA {
      const F32 originals = load_floats<type>(source + (at + within) * size_of(type));
      const int chain = within / lanes % 2;
      errors[chain] = multiply_add(values - originals, values - originals, errors[chain]);
      norms[chain] = multiply_add(originals, originals, norms[chain]);
    });
  }
  return {sum_of_lanes(errors[0] + errors[1]), sum_of_lanes(norms[0] + norms[1])};
}

// Whether no square that matters has left float32's range.
FP8KIT_INLINE bool are_sound(Squares sums) {
  return sums.norm > 1e-20 && sums.norm + sums.error < 1e38;
}

template <Type type>
Squares squares_of(const Format& format, const SquaresRun& whole) {
  const SquaresRun run = whole;
  const Count head = run.count - run.count % line_step;
#ifdef FP8KIT_VECTOR_BYTES
  if (head == run.count && HalvesReader::takes(format)) {
    HalvesReader reader(format);
    const Squares sums =
        narrow_squares<type, line_step>(run.source, head, [&](Count at, auto use) FP8KIT_LAMBDA {
          reader(run.codes + at, [&](Count within, F32 values) FP8KIT_LAMBDA {
            use(within, values * reader.gain() * load<F32>(run.factors + at + within));
          });
        });
    if (!reader.misread() && are_sound(sums)) return sums;
  }
#endif
  char* const target = reinterpret_cast<char*>(run.values);
  decode(format, {run.codes, run.factors, target, Type::float32, run.count});
  Squares sums =
      narrow_squares<type, 2 * lanes>(run.source, head, [&](Count at, auto use) FP8KIT_LAMBDA {
        use(0, load<F32>(run.values + at));
        use(lanes, load<F32>(run.values + at + lanes));
      });
  // float64 takes the last few elements, or else all of them.
  const Count done = are_sound(sums) ? head : 0;
  if (!done) sums = {};
  for (Count at = done; at < run.count; at += lanes) {
    constexpr Count size = size_of(type);
    const Count left = lesser(lanes, run.count - at);
    char buffer[sizeof(U32)];
    float originals[lanes];
    store(originals, load_floats<type>(padded(buffer, run.source + at * size, left * size)));
    for (Count lane = 0; lane < left; ++lane) {
      const double original = originals[lane], error = run.values[at + lane] - original;
      sums += {error * error, original * original};
    }
  }
  return sums;
}

inline Squares squares(const Format& format, const SquaresRun& run) {
  return with_float_type(run.type, [&](auto type) { return squares_of<type.value>(format, run); });
}

}  // namespace fp8kit::core::FP8KIT_ISA
