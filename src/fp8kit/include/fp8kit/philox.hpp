// Philox4x32-10 (Salmon et al., 2011), the generator of stochastic rounding.
#pragma once

#include "lanes.hpp"

namespace fp8kit {
namespace detail {

// The 128 bits of one counter.
template <class V>
struct RandomBlock {
  V low, high;
};

// V has 64-bit lanes. A word lives in a lane's low half, and the high half is left to hold junk.
template <class V>
FP8KIT_INLINE RandomBlock<V> philox(V counter, std::uint64_t seed) {
  const V multiplier0 = splat<V>(std::uint64_t(0xD2511F53));
  const V multiplier1 = splat<V>(std::uint64_t(0xCD9E8D57));
  V word0 = counter, word1 = counter >> 32, word2{}, word3{};
#pragma GCC unroll 10
  for (std::uint64_t step = 0; step < 10; ++step) {
    const V product0 = multiply_low_words(word0, multiplier0);
    const V product1 = multiply_low_words(word2, multiplier1);
    word0 = (product1 >> 32) ^ word1 ^ (seed + step * 0x9E3779B9);
    word2 = (product0 >> 32) ^ word3 ^ ((seed >> 32) + step * 0xBB67AE85);
    word1 = product1;
    word3 = product0;
  }
  return {(word0 & 0xffffffffu) | (word1 << 32), (word2 & 0xffffffffu) | (word3 << 32)};
}

}  // namespace detail

// The 16 random bits of element `index`.
FP8KIT_INLINE std::uint16_t random_bits(std::uint64_t seed, std::uint64_t index) {
  const auto block = detail::philox(index / 8, seed);
  return std::uint16_t((index % 8 < 4 ? block.low : block.high) >> (index % 4 * 16));
}

}  // namespace fp8kit
