// Philox4x32-10 (Salmon et al., 2011), the generator of stochastic rounding.
#pragma once

#include "lanes.hpp"

namespace fp8kit::detail {

// The 128 bits of one counter.
template <class V>
struct RandomBlock {
  V low, high;
};

// V has 64-bit lanes. A word lives in a lane's low half, and the high half is left to hold junk.
// Each round waits for the last, so a caller can have several counters worked on in turn.
template <class V, int count>
FP8KIT_INLINE void philox(const V (&counters)[count], std::uint64_t seed,
                          RandomBlock<V> (&blocks)[count]) {
  const V multiplier0 = splat<V>(std::uint64_t(0xD2511F53));
  const V multiplier1 = splat<V>(std::uint64_t(0xCD9E8D57));
  V word0[count], word1[count], word2[count] = {}, word3[count] = {};
  for (int at = 0; at < count; ++at) word0[at] = counters[at], word1[at] = counters[at] >> 32;
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (std::uint64_t step = 0; step < 10; ++step) {
    for (int at = 0; at < count; ++at) {
      const V product0 = multiply_low_words(word0[at], multiplier0);
      const V product1 = multiply_low_words(word2[at], multiplier1);
      word0[at] = (product1 >> 32) ^ word1[at] ^ (seed + step * 0x9E3779B9);
      word2[at] = (product0 >> 32) ^ word3[at] ^ ((seed >> 32) + step * 0xBB67AE85);
      word1[at] = product1;
      word3[at] = product0;
    }
  }
  for (int at = 0; at < count; ++at)
    blocks[at] = {(word0[at] & 0xffffffffu) | (word1[at] << 32),
                  (word2[at] & 0xffffffffu) | (word3[at] << 32)};
}

// The 16 random bits of element `index`.
FP8KIT_INLINE std::uint16_t random_bits(std::uint64_t seed, std::uint64_t index) {
  const std::uint64_t counter[] = {index / 8};
  RandomBlock<std::uint64_t> block[1];
  philox(counter, seed, block);
  return std::uint16_t((index % 8 < 4 ? block->low : block->high) >> (index % 4 * 16));
}

}  // namespace fp8kit::detail
