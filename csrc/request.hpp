// What the core is asked to do. `_backends/native/settings.py` mirrors `Settings` and its types.
#pragma once

#include <cstdint>
#include <fp8kit/detail/format.hpp>

namespace fp8kit::core {

using namespace detail;

using Count = std::int64_t;
constexpr int max_rank = 64;

enum class Verb : std::int32_t {
  encode,           // numbers to codes
  round,            // numbers to numbers that the format holds
  decode,           // codes to floats
  quantize,         // numbers to codes and scales
  quantize_scaled,  // numbers and given scales to codes
  dequantize,       // codes and scales to floats
  round_scales,     // numbers to scales, rounding up
  measure,          // numbers to the largest magnitude of each block, in float32
  search,           // a matrix of floats, with a block in each row, to the scales of least error
};

enum class Type : std::int32_t {
  code,  // of a format
  float16,
  bfloat16,
  float32,
  float64,
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
};

FP8KIT_INLINE constexpr Count size_of(Type type) {
  constexpr Count sizes[] = {1, 2, 2, 4, 8, 1, 1, 1, 2, 2, 4, 4, 8, 8};
  return sizes[int(type)];
}

// Calls `body` with an unsigned integer of this many bytes.
template <class Body>
void with_word(Count size, Body body) {
  if (size == 1) return body(std::uint8_t{});
  if (size == 2) return body(std::uint16_t{});
  if (size == 4) return body(std::uint32_t{});
  return body(std::uint64_t{});
}

// How a scale is stored: the fields of `ScaleType` in `_spec/scale_types.py` that kernels need.
struct ScaleType {
  Type element;
  bool powers_of_two;  // a scale is one byte, float32's exponent field
  Format format;       // where the element is a code
  float factor;        // the array's tensor scale, by which such a code is multiplied

  FP8KIT_INLINE constexpr Count size() const { return size_of(element); }
};

enum class ScaleRule : std::int32_t { ceil, floor, nearest };

// What a run met in the data, as bits. Python decides which of them are errors.
enum Found : unsigned {
  found_nan = 1,
  found_bad_code = 2,
  found_bad_scale = 4,
  found_declined = 8
};

struct Settings {
  Verb verb;
  Cast cast;
  Type source;
  Format source_format;  // where the source holds codes
  bool source_is_swapped;
  Type target;
  ScaleType scale;
  ScaleRule scale_rule;
  // Whether decoded float32 values use non-temporal stores, which are several times faster where
  // other cores have just read the target. The atomic that ends a task flushes them.
  bool streamed;
  // Whether the codes lie two to a byte along the last axis. Such a source is contiguous, and its
  // shape counts bytes.
  bool packed;
};

// The sums of the squares of some values' errors, and of the values themselves.
struct Squares {
  double error, norm;

  FP8KIT_INLINE void operator+=(Squares more) { error += more.error, norm += more.norm; }
};

// Only the source is strided. The target, scales and companion are contiguous, in C order.
struct Request {
  Settings settings;
  int rank;
  Count shape[max_rank];
  Count strides[max_rank];  // in bytes
  Count block[max_rank];    // all 1 for verbs without scales
  const char* source;
  char* target;
  char* scales;
  // Random bits that replace the generator; or for `search`, float32 weights of the errors, whose
  // `offset` elements repeat. It may be null.
  const char* companion;
  std::uint64_t seed;
  std::uint64_t offset;
  Squares* squares = nullptr;  // if given, quantizing measures its error while the data is in cache
};

}  // namespace fp8kit::core
