// Blocks that lie along one run, measured and encoded in a single loop.
//
// Division is the slowest step, and leaves the rest of the CPU idle. So while one batch of blocks
// is divided and rounded, the next is read from memory and measured.
#pragma once

#include "encode.hpp"
#include "scale.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_VECTOR_BYTES
// A span is `per_span` blocks: one of whole groups, or two that fill a group together.
template <Type type, bool powers_of_two, Count per_span>
Count quantize_batches(const Cast& cast, const Scaling& scaling, const QuantizeRun& whole) {
  constexpr Count size = size_of(type), most_blocks = 64;
  const QuantizeRun run = whole;
  const auto rounder = opaque(ByteRounder(cast));
  const U32 magnitude_mask = opaque(all(Float32::magnitude_mask));
  const Count span = per_span == 2 ? group : run.block;
  const Count blocks = lesser(greater(Count(2048) / span, Count(1)) * per_span, most_blocks);
  const Count batch = blocks * run.block, end = run.count - run.count % batch;

  std::uint32_t amax[most_blocks + lanes] = {};
  U32 folded[most_blocks] = {};
  std::uint32_t scales[most_blocks];
  if (end) measure_blocks<type>(run.source, batch, run.block, amax);
  for (Count start = 0; start < end; start += batch) {
    char* const stored = run.scales + start / run.block * scaling.type.size();
    choose_scales(scaling, amax, blocks, stored);
    for (Count at = 0; at < blocks; at += lanes) {
      if (any_above(load<U32>(amax + at), all(float32_max))) return start;
      const F32 loaded = load_scales(stored + at * scaling.type.size(), scaling.type, blocks - at);
      // The reciprocal of a power of two is exact, so the product is the quotient.
      store(scales + at, powers_of_two ? 1.0f / loaded : loaded);
    }

    const Count ahead = start + batch < end ? batch * size : 0;
    // A group is rounded one pass after it is divided, so that neither waits for the other.
    U16 waiting[2] = {};
    char* waiting_codes = run.codes + start;
    for (Count block = 0, at = start; block < blocks; block += per_span) {
      const F32 pair[2] = {as<F32>(all(scales[block])), as<F32>(all(scales[block + per_span - 1]))};
      U32 max[2] = {};
      for (const Count span_end = at + span; at < span_end; at += group) {
        prefetch<group * size>(run.source + at * size, ahead + 4096);
        U32 quotients[4];
#pragma GCC unroll 4
        for (Count part = 0; part < 4; ++part) {
          const char* const source = run.source + (at + part * lanes) * size;
          const F32 values = load_floats<type>(source), scale = pair[part / 2];
          quotients[part] = as<U32>(powers_of_two ? values * scale : values / scale);
          const U32 later = as<U32>(load_floats<type>(source + ahead)) & magnitude_mask;
          max[part / 2] = greater(max[part / 2], later);
        }
        store(waiting_codes, in_order_twice(rounder(waiting[0], waiting[1])));
        // Under a scale that was computed from finite values, every quotient is finite.
        waiting[0] = rounder.round_to_odd(quotients[0], quotients[1]);
        waiting[1] = rounder.round_to_odd(quotients[2], quotients[3]);
        waiting_codes = run.codes + at;
      }
      folded[block + per_span - 1] = max[1];
      folded[block] = per_span == 2 ? max[0] : greater(max[0], max[1]);
    }
    store(waiting_codes, in_order_twice(rounder(waiting[0], waiting[1])));
    for (Count at = 0; at < blocks; at += lanes)
      store(amax + at, reduce_together<lanes>(folded + at));
  }
  return end;
}
#endif

inline Count quantize([[maybe_unused]] const Cast& cast, [[maybe_unused]] const Scaling& scaling,
                      [[maybe_unused]] const QuantizeRun& run) {
#ifdef FP8KIT_VECTOR_BYTES
  const bool pairs = run.block == group / 2;
  if (ByteRounder::takes(cast) && (pairs || run.block % group == 0)) {
    const auto loop = with_float_type(run.type, [&](auto type) {
      constexpr Type known = type.value;
      if (scaling.type.powers_of_two)
        return pairs ? quantize_batches<known, true, 2> : quantize_batches<known, true, 1>;
      return pairs ? quantize_batches<known, false, 2> : quantize_batches<known, false, 1>;
    });
    return loop(cast, scaling, run);
  }
#endif
  return 0;
}

}  // namespace fp8kit::core::FP8KIT_ISA
