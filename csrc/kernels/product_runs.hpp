// What the inner loops of matrix products are given.
#pragma once

#include "../request.hpp"

namespace fp8kit::core {

// A panel holds dequantized lines of a matrix, as floats, this far apart.
constexpr Count panel_length = 768, panel_stride = panel_length + 16;
constexpr int dot_lines = 4;

// The float32 factor of a product, in scratch, and the sums that its rows add to.
struct FloatRows {
  const float* values;
  Count stride, count;
  float* sums;
  Count sums_stride;
  const float* magnified;  // the same rows from `magnify_row`, or null
};

constexpr Count line_step = 32;
constexpr int most_fused_rows = 4;

// Lines of codes or of 16-bit floats. Their length, and every block that ends inside it, are
// multiples of `line_step`.
struct LineRun {
  Type type;
  Format format;
  const char* codes;
  Count stride, lines, length;
  const float* const* scales;  // for each line, a scale for each block
  Count scale_count;           // all of them lie together, from the first line's on
  Count block, phase;          // the lines start `phase` elements into a block
  Count prefetch;              // how many bytes ahead of what it reads
};

// Integer products work on groups of elements along K, each under one scale of either factor.
constexpr Count group_length = 16, group_bytes = group_length / 2, tile_groups = 16;
constexpr int most_digits = 3;
// They take K in pieces, and lines of scratch for one piece are this many floats apart.
constexpr Count integer_piece = 1024, piece_stride = integer_piece + group_length;

// Groups of the wide factor in fixed point. An element is its group's unit times an integer, whose
// base-256 digits are signed bytes. Tiles with fewer digits than the most end early.
struct DigitTile {
  float units[tile_groups];
  std::int32_t offsets[tile_groups];  // take away what the weights' bias adds to a group's sum
  // For each digit: the even and the odd ones of a group's first 8 elements, then of its last 8.
  std::uint32_t words[most_digits][4][tile_groups];
};

FP8KIT_INLINE constexpr Count tile_size(int digits) { return (2 + 4 * digits) * tile_groups * 4; }

// An element that fixed point does not hold closely enough, and its place among the values.
struct Leftover {
  float value;
  std::int32_t at;
};

// Groups to be made into a tile. Group i starts at `values[first + starts[i]]`.
struct SplitRun {
  const float* values;
  const float* scales;  // for every `group_length` values; or null
  Count first;
  const Count* starts;
  Count groups;  // the rest of `starts` must lead to zeros
  int digits;
  float tolerance;  // the relative error from which on an element is a leftover
  // Whether a leftover is what the digits miss. If not, it is the whole element, and they are 0.
  bool keeps_digits;
  DigitTile* tile;
  Leftover* leftovers;  // with room for every element
};

// Each 4-bit code's value, as a multiple of the format's smallest.
struct NibbleTable {
  static constexpr int largest = 15;
  std::int8_t multiples[16];
  float quantum;
};

// A vector's worth of packed lines, to be unpacked into its columns of a panel. They are read
// `panel_read` bytes at a time.
struct PanelSource {
  const NibbleTable& table;
  const char* bytes;
  Count stride, groups;
  const float* scales;  // in scratch, with `blocks` for each line
  Count blocks;
  Count block, phase;  // in groups: the lines start `phase` into a block
  bool powers_of_two;
};
constexpr Count panel_read = 32;

// Up to `tile_groups` rows times a panel. There is a tile for each of the panel's groups.
struct PanelRun {
  const char* tiles;
  int digits;
  Count rows, groups;
  const float* panel;
  const Leftover* leftovers;  // whose rows are `piece_stride` apart
  Count leftover_count;
  float* sums;  // rows as wide as the panel
  // Codes and scales to prefetch, as many as the panel has; or null.
  const char *next_codes, *next_scales;
};

// One row times packed lines with scales of one byte, all as they are stored. Whole steps are
// read, so `row_overread` bytes after each line and its scales must be readable.
struct PackedRowRun {
  const NibbleTable& table;
  const char* tiles;  // in the order of `IntegerKernels::group_of_lane`
  int digits;
  const char *bytes, *scales;
  Count stride, scale_stride, lines, groups;
  int block_shift;  // a scale serves 2 to this power of groups
  int scale_shift;  // moves a scale's code to its place in a float32, whose bias is not applied
  std::uint32_t largest_scale;  // as a code
  // A line's sum must be large enough for an error of `tolerance` to cover these two.
  const float* misses;  // for each lane, times its largest scale
  float least_error;
  float tolerance;
  float factor;
  float* sums;  // NaN where that does not hold
};
constexpr Count row_overread = 128;

struct IntegerKernels {
  Count panel_columns;
  float digits_per_float;  // how many digits take as long as multiplying in float32 does
  // For each column and group, a panel has a word for every four weights and one for their scale.
  static constexpr Count group_words = group_length / 4 + 1;
  // Which of `lanes` groups of a line `multiply_row` has in a lane.
  Count (*group_of_lane)(Count lane);
  // Returns how many leftovers there are, or -1 if a value or a scale is too extreme.
  Count (*split)(const SplitRun&);
  // Returns false if a scale is too extreme.
  bool (*unpack_panel)(const PanelSource&, float* columns);
  void (*multiply_panel)(const PanelRun&);
  void (*multiply_row)(const PackedRowRun&);
};

// See `strips.hpp`. The sums of a tile stay in registers.
constexpr Count strip_length = 256;
constexpr int tile_strips = 3;
FP8KIT_INLINE constexpr Count strip_stride_for(Count lines) { return lines * strip_length + 16; }

// Codes in the order of a strip, with scales in that order too: one step for each block.
struct CodeStrip {
  const Format& format;
  const char* codes;
  const float* scales;
  Count length, block, phase;  // along K, which starts `phase` steps into a block
  // If this is given, the codes are packed, and a word of 8 takes the place of each code.
  const NibbleTable* table;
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
  Count rows, columns, group;
  std::int32_t kept_bits;  // of a tensor core
  bool are_short;  // for a group of one: whether each value is 0, or has 12 bits and lies in 2^±40
};

}  // namespace fp8kit::core
