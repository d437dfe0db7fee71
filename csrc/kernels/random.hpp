// The random bits of stochastic rounding, one counter to a lane.
#pragma once

#include "memory.hpp"

namespace fp8kit::core::FP8KIT_ISA {

inline void generate(std::uint64_t seed, std::uint64_t first_counter, Count count, char* random) {
  constexpr std::uint64_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
  constexpr Count step = sizeof(U64) / 8;
  U64 counters = load<U64>(lane_numbers) + first_counter;
  for (Count at = 0; at < count; at += step, counters += std::uint64_t(step)) {
    const RandomBlock<U64> block = philox(counters, seed);
    store_interleaved(random + at * 16, block.low, block.high);
  }
}

}  // namespace fp8kit::core::FP8KIT_ISA
