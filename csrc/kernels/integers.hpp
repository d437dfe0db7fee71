// Products of 4-bit weights, which are small integers, and rows in fixed point.
//
// The sum of a group's 16 products is exact in 32 bits. It is converted and scaled once.
#pragma once

#include <type_traits>

#include "digits.hpp"
#include "nibbles.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_VECTOR_BYTES
constexpr int panel_vectors = registers / 8;  // their weights for a group take half the registers
constexpr Count panel_columns = panel_vectors * lanes;
constexpr Count panel_step = IntegerKernels::group_words * panel_columns;  // for each group

// For each of `count` vectors of groups, the exact sums of their weights times one group's
// integers. `read(words)` gives a vector of the tile's words, or of its offsets.
template <int digits, int count, class Read>
FP8KIT_INLINE void sum_groups(const U8 (&weights)[count][4], const DigitTile& tile, Read read,
                              U32 (&totals)[count]) {
  const U32 offsets = weight_bias ? read(tile.offsets) : U32{};
  const auto add_digit = [&](auto known) FP8KIT_LAMBDA {
    constexpr int digit = known.value;
    constexpr bool continues = digit == 0 && std::is_same_v<ByteSums, U32>;
    ByteSums sums[count];
    FP8KIT_UNROLLED(int word = 0; word < 4; ++word) {
      const U32 row = read(tile.words[digit][word]);
      FP8KIT_UNROLLED(int i = 0; i < count; ++i)
      sums[i] = add_byte_products(word        ? sums[i]
                                  : continues ? ByteSums(offsets)
                                              : ByteSums{},
                                  weights[i][word], row);
    }
    FP8KIT_UNROLLED(int i = 0; i < count; ++i)
    totals[i] = in_register(U32(shifted_sums<8 * digit>(sums[i]) + (digit       ? totals[i]
                                                                    : continues ? U32{}
                                                                                : offsets)));
  };
  add_digit(Known<0>{});
  if constexpr (digits > 1) add_digit(Known<1>{});
  if constexpr (digits > 2) add_digit(Known<2>{});
}

// In a panel, a lane is a column.
inline bool unpack_panel(const PanelSource& whole, float* columns) {
  const PanelSource source = whole;  // a local copy, which stores cannot alias
  const Unpacker unpack(source.table, weight_bias);
  const F32 quantum = every(source.table.quantum);
  U32 scales[integer_piece / group_length + 4], largest = {}, below_least = all(-1);
  for (Count block = 0; block < source.blocks; block += 4)
    load_transposed([&](int lane)
                        FP8KIT_LAMBDA { return source.scales + lane * source.blocks + block; },
                    scales + block);
  for (Count block = 0; block < source.blocks; ++block) {
    const U32 magnitude = magnitude_of(as<F32>(scales[block]));
    largest = greater(largest, magnitude);
    below_least = lesser(below_least, U32(magnitude - 1));  // zero wraps around
  }

  constexpr int step = panel_read / group_bytes;
  const U32* scale = scales;
  for (Count group = 0, phase = source.phase; group < source.groups; group += step) {
    U32 codes[2 * step];
    FP8KIT_UNROLLED(int at = 0; at < step; at += 2)
    load_transposed(
        [&](int lane) FP8KIT_LAMBDA {
          return source.bytes + lane * source.stride + (group + at) * group_bytes;
        },
        codes + 2 * at);
    FP8KIT_UNROLLED(int at = 0; at < step; ++at) {
      if (group + at == source.groups) break;
      float* const to = columns + (group + at) * panel_step;
      U8 weights[4];
      unpack(codes[2 * at], weights);
      unpack(codes[2 * at + 1], weights + 2);
      FP8KIT_UNROLLED(int word = 0; word < 4; ++word)
      store(to + word * panel_columns, weights[word]);
      store(to + 4 * panel_columns, as<F32>(*scale) * quantum);
      if (++phase == source.block) ++scale, phase = 0;
    }
  }
  // Beyond these limits, dequantizing would clamp a weight, or round it as a subnormal.
  return !any_above(largest, as<U32>(every(0x1p100f))) &&
         (source.powers_of_two ||
          !any_above(as<U32>(every(0x1p-100f)), below_least & Float32::magnitude_mask));
}

// A group's weights stay in registers while the rows pass by.
template <int digits>
[[gnu::noinline]] void multiply_groups(const PanelRun& whole) {
  const PanelRun run = whole;  // a local copy, which stores cannot alias
  for (Count group = 0; group < run.groups; ++group) {
    if (run.next_codes) {
      prefetch<panel_columns * group_bytes>(run.next_codes, group * panel_columns * group_bytes);
      prefetch<1>(run.next_scales, group * panel_columns);
    }
    const float* const from = run.panel + group * panel_step;
    const auto& tile = *reinterpret_cast<const DigitTile*>(run.tiles + group * tile_size(digits));
    U8 weights[panel_vectors][4];
    FP8KIT_UNROLLED(int v = 0; v < panel_vectors; ++v)
    FP8KIT_UNROLLED(int word = 0; word < 4; ++word)
    weights[v][word] = in_register(load<U8>(from + word * panel_columns + v * lanes));
    U32 totals[panel_vectors], next[panel_vectors];
    const auto sum_row = [&](Count row) FP8KIT_LAMBDA {
      sum_groups<digits>(
          weights, tile, [&](const auto* words) FP8KIT_LAMBDA { return all(words[row]); }, next);
    };
    // With one digit, a row is a short chain of slow steps. So the next is begun before it ends.
    constexpr bool overlaps = digits == 1 && registers == 16;
    if (overlaps) sum_row(0);
    for (Count row = 0; row < run.rows; ++row) {
      if (!overlaps) sum_row(row);
      FP8KIT_UNROLLED(int v = 0; v < panel_vectors; ++v) totals[v] = next[v];
      if (overlaps && row + 1 < run.rows) sum_row(row + 1);
      const F32 unit = every(tile.units[row]);
      FP8KIT_UNROLLED(int v = 0; v < panel_vectors; ++v) {
        float* const sums = run.sums + row * panel_columns + v * lanes;
        const F32 scales = load<F32>(from + 4 * panel_columns + v * lanes);
        store(sums, multiply_add(to_float(totals[v]) * unit, scales, load<F32>(sums)));
      }
    }
  }
}

inline void multiply_panel(const PanelRun& run) {
  with_count<most_digits>(run.digits, [&](auto digits) { multiply_groups<digits.value>(run); });
  for (const Leftover* each = run.leftovers; each < run.leftovers + run.leftover_count; ++each) {
    const std::uint32_t row = each->at / piece_stride, k = each->at % piece_stride;
    const float* const from = run.panel + k / group_length * panel_step;
    const float* const words = from + (k / 8 % 2 * 2 + k % 2) * panel_columns;
    const U32 to_top = all(24 - k % 8 / 2 * 8);
    const F32 value = every(each->value);
    FP8KIT_UNROLLED(int v = 0; v < panel_vectors; ++v) {
      float* const sums = run.sums + row * panel_columns + v * lanes;
      const I32 multiples = (I32(load<U32>(words + v * lanes) << to_top) >> 24) - weight_bias;
      const F32 weights =
          to_float(U32(multiples)) * load<F32>(from + 4 * panel_columns + v * lanes);
      store(sums, multiply_add(weights, value, load<F32>(sums)));
    }
  }
}

// In the stored layout, a lane is one of a line's groups. The lines lie `apart` from each other,
// since memory serves several distant streams faster than one.
template <int digits, int count>
[[gnu::noinline]] void multiply_packed_lines(const PackedRowRun& whole, Count first, Count apart,
                                             const U8 (&scale_picks)[2]) {
  const PackedRowRun run = whole;  // a local copy, which stores cannot alias
  const Unpacker unpack(run.table, weight_bias);
  const U32 scale_shift = all(run.scale_shift);
  for (const Count end = first + apart; first < end; ++first) {
    const char* const bytes = run.bytes + first * run.stride;
    const char* const codes = run.scales + first * run.scale_stride;
    F32 sums[count] = {};
    U32 largest[count] = {};
    for (Count group = 0; group < run.groups; group += lanes) {
      // The tile is moved along, so that this step's groups are its first.
      const char* start = run.tiles + std::size_t(group) / tile_groups * tile_size(digits) +
                          std::size_t(group) % tile_groups * 4;
      const auto read = [](const auto* words) FP8KIT_LAMBDA { return load<U32>(words); };
      const U8& picks = scale_picks[group + lanes >= run.groups];
      FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
        const char* const from = bytes + line * apart * run.stride + group * group_bytes;
        const char* const stored =
            codes + line * apart * run.scale_stride + (group >> run.block_shift);
        prefetch<2 * sizeof(U32)>(from, 1024);
        prefetch<1>(stored, 256);
        // With few registers, each line must load the row anew, or GCC would spill it.
        if (registers == 16) asm volatile("" : "+r"(start));
        const auto& tile = *reinterpret_cast<const DigitTile*>(start);
        U32 words[2], totals[1];
        U8 weights[1][4];
        unzip_words(load<U32>(from), load<U32>(from + sizeof(U32)), words);
        unpack(words[0], weights[0]);
        unpack(words[1], weights[0] + 2);
        sum_groups<digits>(weights, tile, read, totals);
        const U32 scales = U32(look_up(repeat_part(stored), picks)) << scale_shift;
        largest[line] = greater(largest[line], scales);
        sums[line] = multiply_add(to_float(totals[0]) * as<F32>(read(tile.units)), as<F32>(scales),
                                  sums[line]);
      }
    }
    FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
      // The lanes' magnitudes add up to no more than those of the products do.
      const F32 spare = as<F32>(magnitude_of(sums[line])) * run.tolerance -
                        as<F32>(largest[line]) * load<F32>(run.misses);
      const bool holds = sum_of_lanes(spare) >= run.least_error &&
                         !any_above(largest[line], all(run.largest_scale) << scale_shift);
      run.sums[first + line * apart] =
          holds ? sum_of_lanes(sums[line]) * run.factor : __builtin_nanf("");
    }
  }
}

inline void multiply_row(const PackedRowRun& run) {
  // Which stored scale each lane takes: in a whole step, and in a line's last.
  U32 picks[2];
  for (Count lane = 0; lane < lanes; ++lane) {
    const Count group = group_of_lane(lane);
    picks[0][lane] = 0x80808000 | group >> run.block_shift;
    picks[1][lane] = group <= (run.groups - 1) % lanes ? picks[0][lane] : 0x80808080;
  }
  const U8 scale_picks[2] = {U8(picks[0]), U8(picks[1])};
  constexpr int streams = 4;
  const Count apart = run.lines / streams, done = apart * streams;
  with_count<most_digits>(run.digits, [&](auto digits) {
    multiply_packed_lines<digits.value, streams>(run, 0, apart, scale_picks);
    multiply_packed_lines<digits.value, 1>(run, done, run.lines - done, scale_picks);
  });
}

constexpr IntegerKernels integer_kernels = {panel_columns, std::is_same_v<ByteSums, U32> ? 6 : 2.6f,
                                            group_of_lane, split,
                                            unpack_panel,  multiply_panel,
                                            multiply_row};
constexpr const IntegerKernels* integers = &integer_kernels;
#else
constexpr const IntegerKernels* integers = nullptr;
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
