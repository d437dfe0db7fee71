// The random bits of stochastic rounding, one counter to a lane.
#pragma once

#include "memory.hpp"

namespace fp8kit::core::FP8KIT_ISA {

inline void generate(std::uint64_t seed, std::uint64_t first_counter, Count count, char* random) {
  constexpr std::uint64_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
  constexpr Count step = sizeof(U64) / 8;
  U64 first = load<U64>(lane_numbers) + first_counter;
  for (Count at = 0; at < count; at += 2 * step, first += std::uint64_t(2 * step)) {
    const U64 counters[] = {first, first + std::uint64_t(step)};
    RandomBlock<U64> blocks[2];
    philox(counters, seed, blocks);
    store_interleaved(random + at * 16, blocks[0].low, blocks[0].high);
    store_interleaved(random + (at + step) * 16, blocks[1].low, blocks[1].high);
  }
}

}  // namespace fp8kit::core::FP8KIT_ISA
