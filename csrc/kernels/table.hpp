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

// A panel holds dequantized lines of a matrix, as floats, this far apart.
constexpr Count panel_length = 768, panel_stride = panel_length + 16;
constexpr int dot_lines = 4;

// The float32 factor of a product, in scratch, and the sums that its rows add to.
struct FloatRows {
  const float* values;
  Count stride, count;
  float* sums;
  Count sums_stride;
  const float* magnified;  // the only row, from `magnify_row`; or null
};

constexpr Count line_step = 32;
constexpr int most_fused_rows = 4;

// Lines of codes. Their length, and every block that ends inside it, are multiples of `line_step`.
struct LineRun {
  Format format;
  const char* codes;
  Count stride, lines, length;
  const float* const* scales;  // for each line, a scale for each block
  Count scale_count;           // all of them lie together, from the first line's on
  Count block, phase;          // the lines start `phase` elements into a block
  Count prefetch;
};

constexpr Count nibble_group = 16, nibble_step = 64;

// The two bytes of each code's bfloat16 value.
struct NibbleTable {
  std::uint8_t high[16], low[16];
  float scales[256];  // by their codes
};

// A line of packed codes, whose length is a multiple of `nibble_step`.
struct NibbleRun {
  const NibbleTable* table;
  const char* bytes;
  const std::uint8_t* scales;  // each for 2^shift times `nibble_group` elements
  bool wide;                   // whether the scales are float32, and not codes
  int shift;                   // 0 or 1
  const float* x;              // see `reorder` in `product/nibble_rows.cpp`
  Count length;
};

// See `strips.hpp`. The sums of a tile stay in registers.
constexpr Count strip_lines = 8, strip_length = 256, strip_stride = strip_lines * strip_length + 16;
constexpr int tile_rows = 4, tile_strips = 3;

// Codes in the order of a strip, with scales in that order too: one step for each block.
struct CodeStrip {
  const Format& format;
  const char* codes;
  const float* scales;
  Count length, block, phase;  // along K, which starts `phase` steps into a block
};

// One strip of rows times several strips of columns.
struct StripRun {
  const float *left, *right;
  Count rows, columns, length;
  float* sums;
  Count stride;
  bool accumulate;  // or else overwrite the sums
};

// See `pairs.hpp`. A strip's words are followed, from `pair_scales` on, by the scales of its lines
// for each period.
constexpr Count pair_lines = 16, pair_length = 512, shortest_period = 16;
constexpr Count pair_scales = pair_lines * pair_length / 2;
constexpr Count pair_stride = pair_scales + pair_lines * (pair_length / shortest_period + 1);
constexpr int pair_tile_rows = 8, pair_tile_strips = 3;

// The two bytes of each code's bfloat16 value.
struct ByteTables {
  std::uint8_t high[256], low[256];
};

// Lines that are contiguous along K or across it. Strides are in bytes.
struct PairSource {
  const char* data;
  Count across, along, lines, length;
  const ByteTables* tables;  // null if the elements are bfloat16 already
};

// The least magnitude other than zero, and the greatest, as float32 bits.
struct Extent {
  std::uint32_t least = 1u << 31, greatest = 0;

  FP8KIT_INLINE void operator|=(Extent more) {
    least = more.least < least ? more.least : least;
    greatest = more.greatest > greatest ? more.greatest : greatest;
  }
};

struct PairRun {
  StripRun strips;
  Count period, phase;  // both even; K starts `phase` steps into a period
};

constexpr Count group_tile = 64;

// A group of products for a tile of sums. The factors have a line for each step of K, and lines
// of every array are `group_tile` apart.
struct GroupRun {
  const float* values[2];
  const std::int32_t* exponents[2];
  float* sums;
  Count rows, columns;
  std::int32_t group, kept_bits;
};

struct Kernels {
  const char* name;
  // These two return `Found` bits.
  unsigned (*encode)(const Cast&, const EncodeRun&);
  unsigned (*decode)(const Format&, const DecodeRun&);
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

  void (*search)(const Format&, const ScaleType&, const SearchRun&);
  void (*round_with_feedback)(const FeedbackRun&);
  // `count` codes to half as many bytes, and back.
  void (*pack)(const char* codes, Count count, char* bytes);
  void (*unpack)(const char* bytes, Count count, char* codes);
  // Whether sums may be multiplied by these scales, in place of each value.
  bool (*are_moderate)(const float* scales, Count count);
  float (*dot_nibbles)(const NibbleRun&);  // null where the instruction set has none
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
