// Blocks that lie along one run, measured and encoded in a single loop.
//
// Division is the slowest step, and leaves the rest of the CPU idle. So while one batch of blocks
// is divided and rounded, the next is read from memory and measured.
#pragma once

#include "encode.hpp"
#include "scale.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_VECTOR_BYTES
template <Type type>
Count quantize_batches(const Cast& cast, const Scaling& scaling, const QuantizeRun& whole) {
  constexpr Count size = size_of(type), most_blocks = 64;
  const QuantizeRun run = whole;
  const auto rounder = opaque(ByteRounder(cast));
  const U32 magnitude_mask = opaque(all(Float32::magnitude_mask));
  // A span is a block, or two that fill a group together.
  const Count span = greater(run.block, group), per_span = span / run.block;
  const Count blocks = lesser(greater(Count(2048) / span, Count(1)) * per_span, most_blocks);
  const Count batch = blocks * run.block, end = run.count - run.count % batch;

  std::uint32_t amax[most_blocks + lanes] = {};
  U32 folded[most_blocks] = {};
  float scales[most_blocks];
  if (end) measure_blocks<type>(run.source, batch, run.block, amax);
  for (Count start = 0; start < end; start += batch) {
    char* const stored = run.scales + start / run.block * size_of(scaling.type);
    choose_scales(scaling, amax, blocks, stored);
    for (Count at = 0; at < blocks; at += lanes) {
      if (any_above(load<U32>(amax + at), all(float32_max))) return start;
      store(scales + at,
            load_scales(stored + at * size_of(scaling.type), scaling.type, blocks - at));
    }

    const Count ahead = start + batch < end ? batch * size : 0;
    for (Count block = 0, at = start; block < blocks; block += per_span) {
      const F32 divisors[2] = {splat<F32>(scales[block]), splat<F32>(scales[block + per_span - 1])};
      U32 max[2] = {};
      for (const Count span_end = at + span; at < span_end; at += group) {
        prefetch<group * size>(run.source + at * size, ahead + 4096);
        U32 quotients[4];
#pragma GCC unroll 4
        for (Count part = 0; part < 4; ++part) {
          const char* const source = run.source + (at + part * lanes) * size;
          quotients[part] = as<U32>(load_floats<type>(source) / divisors[part / 2]);
          const U32 later = as<U32>(load_floats<type>(source + ahead)) & magnitude_mask;
          max[part / 2] = greater(max[part / 2], later);
        }
        // Under a scale that was computed from finite values, every quotient is finite.
        store(run.codes + at,
              in_order_twice(rounder(rounder.round_to_odd(quotients[0], quotients[1]),
                                     rounder.round_to_odd(quotients[2], quotients[3]))));
      }
      folded[block + per_span - 1] = max[1];
      folded[block] = per_span == 2 ? max[0] : greater(max[0], max[1]);
    }
    for (Count at = 0; at < blocks; at += lanes)
      store(amax + at, reduce_together<lanes>(folded + at));
  }
  return end;
}
#endif

inline Count quantize([[maybe_unused]] const Cast& cast, [[maybe_unused]] const Scaling& scaling,
                      [[maybe_unused]] const QuantizeRun& run) {
#ifdef FP8KIT_VECTOR_BYTES
  if (ByteRounder::takes(cast) && (run.block % group == 0 || run.block == group / 2))
    return with_float_type(
        run.type, [&](auto type) { return quantize_batches<type.value>(cast, scaling, run); });
#endif
  return 0;
}

}  // namespace fp8kit::core::FP8KIT_ISA
