// The arguments that say how to round. Where SYCL has a mode, this is its name.
#pragma once

#include <type_traits>

#include "format.hpp"
#include "philox.hpp"

namespace fp8kit {

enum class rounding {
  to_even = int(detail::Rounding::nearest_even),
  to_away = int(detail::Rounding::nearest_away),
  toward_zero = int(detail::Rounding::toward_zero),
  upward = int(detail::Rounding::toward_positive),
  downward = int(detail::Rounding::toward_negative),
  to_odd = int(detail::Rounding::to_odd),
};

enum class saturation {
  none = int(detail::Overflow::nonfinite),       // Inf, or NaN where there is none
  finite = int(detail::Overflow::saturate),      // the max, for Inf too
  propagate = int(detail::Overflow::propagate),  // the max, but Inf stays Inf or becomes NaN
};

// Rounds stochastically, as Python does with `seed=*pseed`, then adds 0x9E3779B9 to the seed.
// The update is not atomic, so each thread needs a seed of its own.
struct stochastic_seed {
  FP8KIT_INLINE explicit stochastic_seed(std::uint32_t* seed) : pseed(seed) {}
  std::uint32_t* const pseed;
};

// Rounds stochastically, as Python does with this `seed` and `offset`. It has no state to share.
struct stochastic_at {
  FP8KIT_INLINE explicit stochastic_at(std::uint64_t key, std::uint64_t index)
      : seed(key), offset(index) {}
  std::uint64_t seed;
  std::uint64_t offset;
};

namespace detail {

template <class T>
constexpr bool is_mode = std::is_same_v<T, rounding> || std::is_same_v<T, stochastic_seed> ||
                         std::is_same_v<T, stochastic_at>;

// What one conversion takes from its mode.
struct Draw {
  Rounding rounding;
  std::uint64_t seed, offset;

  FP8KIT_INLINE std::uint16_t bits(std::uint64_t element) const {
    return rounding == Rounding::stochastic ? random_bits(seed, offset + element) : 0;
  }
};

FP8KIT_INLINE Draw draw(rounding mode) { return {Rounding(mode), 0, 0}; }

FP8KIT_INLINE Draw draw(stochastic_at mode) {
  return {Rounding::stochastic, mode.seed, mode.offset};
}

// An odd step visits all 2^32 seeds, where feeding random bits back would cycle after about 2^16.
// This one, 2^32 over the golden ratio, also keeps the streams of consecutive seeds far apart.
FP8KIT_INLINE Draw draw(stochastic_seed mode) {
  const std::uint32_t seed = *mode.pseed;
  *mode.pseed = seed + 0x9E3779B9u;
  return {Rounding::stochastic, seed, 0};
}

}  // namespace detail
}  // namespace fp8kit
