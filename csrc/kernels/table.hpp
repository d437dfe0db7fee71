// The inner loops of one instruction set. Each works on a contiguous run, at any alignment.
#pragma once

#include "../request.hpp"

namespace fp8kit::core {

// Scratch arrays are read and written in whole vectors, so they end with this many spare elements.
constexpr Count scratch_margin = 64;

struct EncodeRun {
  const char* source;
  Type type;              // a float type; not float64 where there are divisors
  const float* divisors;  // scratch, or null
  const char* random;     // 16 bits an element, for stochastic rounding
  char* codes;
  Count count;
  Count prefetch;  // how many bytes ahead of the source the next run lies
};

struct DecodeRun {
  const char* codes;
  const float* factors;  // scratch, or null
  char* target;
  Type type;  // a float type
  Count count;
};

struct QuantizeRun {
  const char* source;
  Type type;  // a float type, not float64
  Count block;
  char* codes;
  char* scales;
  Count count;
};

// How the largest magnitude of a block becomes its scale. Floats are given as their bits.
struct Scaling {
  Type type;
  ScaleRule rule;
  std::uint32_t max;
  std::uint32_t least;
};

struct Kernels {
  const char* name;
  // These two return `Finding` bits.
  unsigned (*encode)(const Cast&, const EncodeRun&);
  unsigned (*decode)(const Format&, const DecodeRun&);
  // Writes the 16 bytes of each of `count` counters to scratch.
  void (*generate)(std::uint64_t seed, std::uint64_t first_counter, Count count, char* random);
  // Raises scratch `amax[i]` to the float32 bits of the largest magnitude in block i of the run.
  void (*measure)(const char* source, Type, Count count, Count block, std::uint32_t* amax);
  // Stores the scale for each entry of scratch `amax`.
  void (*choose_scales)(const Scaling&, const std::uint32_t* amax, Count count, char* scales);
  // Writes each element's scale to scratch, for a run that starts `phase` elements into a block.
  void (*spread)(const char* scales, Type, Count phase, Count block, Count count, float* each);
  // A faster way through `measure`, `choose_scales`, `spread` and `encode` for common schemes.
  // Returns how many elements it took: whole blocks from the start of the run, or none.
  Count (*quantize)(const Cast&, const Scaling&, const QuantizeRun&);
};

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels;
}

}  // namespace fp8kit::core
