// The inner loops of one instruction set. Each works on a contiguous run, at any alignment.
#pragma once

#include "product_runs.hpp"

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
  const float* factors;  // scratch, or null; only for codes of one byte
  char* target;
  Type type;  // a float type
  Count count;
  bool streamed = false;  // see `Settings`
};

struct QuantizeRun {
  const char* source;
  Type type;  // a float type, not float64
  Count block;
  char* codes;
  char* scales;
  Count count;
};

// Codes, to be compared with the floats that they were made from.
struct SquaresRun {
  const char* source;
  Type type;  // a float type, not float64
  const char* codes;
  const float* factors;  // scratch
  float* values;         // scratch, for the kernel's own use
  Count count;
};

// How the largest magnitude of a block becomes its scale. Floats are given as their bits.
struct Scaling {
  ScaleType type;
  ScaleRule rule;
  std::uint32_t max;
  std::uint32_t least;
};

// One block, whose plain scale is replaced by the best.
struct SearchRun {
  const char* source;
  Type type;             // a float type, not float64
  const float* weights;  // or null
  Count count;
  char* scale;
};

constexpr Count feedback_columns = 128, longest_searched_block = 32, most_tried = 16;

// The scales among which a block chooses: `ScaleChoice` in `_backends/native/feedback.py`.
struct ScaleChoice {
  const float* scales;
  Count count, block, below, tried;
};

// One group of rows of a panel of `feedback_columns` columns, both in the order of rounding.
struct FeedbackRun {
  Format format;
  Count rows;
  const float* weights;
  // The weights with the feedback of earlier panels. Each is replaced by what later rows take up.
  float* targets;
  float* scales;  // for each element. They are given if `choice.count` is 0, and are chosen if not
  float* elements;
  const float* column_feedback;  // (i, j) is the share of column i's error that j takes up
  const float* column_costs;
  const float* row_feedback;  // (j, i) is the same for rows
  ScaleChoice choice;
};

struct Kernels {
  const char* name;
  Count lanes;  // of 32 bits in a vector
  // These two return `Found` bits.
  unsigned (*encode)(const Cast&, const EncodeRun&);
  unsigned (*decode)(const Format&, const DecodeRun&);
  // A faster way through both, which writes floats of the source's type in place of codes. Returns
  // how many it took from the start of the run: it stops near the first that is beyond the max.
  Count (*round_in_range)(const Cast&, const EncodeRun&);
  // Writes the 16 bytes of each of `count` counters to scratch.
  void (*generate)(std::uint64_t seed, std::uint64_t first_counter, Count count, char* random);
  // Raises scratch `amax[i]` to the float32 bits of the largest magnitude in block i of the run.
  void (*measure)(const char* source, Type, Count count, Count block, std::uint32_t* amax);
  // Stores the scale for each entry of scratch `amax`.
  void (*choose_scales)(const Scaling&, const std::uint32_t* amax, Count count, char* scales);
  // Writes each element's scale to scratch, for a run that starts `phase` elements into a block.
  void (*spread)(const char* scales, ScaleType, Count phase, Count block, Count count, float* each);
  // A faster way through `measure`, `choose_scales`, `spread` and `encode` for common schemes.
  // Returns how many elements it took: whole blocks from the start of the run, or none.
  Count (*quantize)(const Cast&, const Scaling&, const QuantizeRun&);

  // Adds each row's dot product with each of `dot_lines` lines to its sums.
  void (*dot_panel)(const FloatRows&, const float* panel, Count length);
  // Adds the lines, each times one element of a row, to that row's sums.
  void (*mix_panel)(const FloatRows&, const float* panel, Count lines, Count length);
  // Shortcuts that do either straight from codes, and that fill a panel. After they return false,
  // for a format that they do not take or a code that is not finite, their results are worthless.
  bool (*multiply_lines)(const LineRun&, const FloatRows&, bool along_k);
  bool (*widen_lines)(const LineRun&, float* panel);
  void (*add_group)(const GroupRun&);
  void (*accumulate)(const Cast&, const GroupRun&);

  void (*search)(const Format&, const ScaleType&, const SearchRun&);
  // A shortcut for `blocks` blocks in a row. It sets `settled[i]` if block i needs no `search`.
  void (*screen_scales)(const Format&, const ScaleType&, const SearchRun&, Count blocks,
                        bool* settled);
  void (*round_with_feedback)(const FeedbackRun&);
  // `count` codes to half as many bytes, and back.
  void (*pack)(const char* codes, Count count, char* bytes);
  void (*unpack)(const char* bytes, Count count, char* codes);
  Squares (*squares)(const Format&, const SquaresRun&);
  // Prepares whole steps of a row for `tiny_row.hpp`, or returns false if that cannot serve.
  bool (*magnify_row)(const Format&, const float* row, Count length, float* to);

  // These three are null where large products are left to BLAS. The first makes a strip of lines
  // that are contiguous along K, whose elements have `size` bytes.
  void (*interleave_lines)(const char* from, Count size, Count stride, Count length, char* to);
  // A shortcut, as `widen_lines` is.
  bool (*widen_strip)(const CodeStrip&, float* strip);
  void (*multiply_strips)(const StripRun&);

  // These three are null without AVX-512, and the last needs its bfloat16 extension too.
  void (*make_pairs)(const PairSource&, float* strips);
  // Measures a strip, after multiplying it by any scales, which lie as those of a `CodeStrip` do.
  Extent (*finish_pairs)(float* strip, Count length, const float* scales, Count block, Count phase);
  void (*multiply_pairs)(const PairRun&);

  const IntegerKernels* integers;  // null without vectors, and on Arm they need an extension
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
