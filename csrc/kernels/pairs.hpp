// The steps of a large product in bfloat16. A strip of pairs holds `pair_lines` lines of a factor
// side by side, and each of its words holds two neighbours along K.
#pragma once

#include "panels.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_PAIRS
static_assert(lanes == pair_lines);

// Reads up to `step` neighbours in memory as bfloat16, and gives zeros for the rest.
template <bool coded>
class PairReader {
 public:
  static constexpr Count step = 4 * lanes, size = coded ? 1 : 2;

  FP8KIT_INLINE explicit PairReader(const ByteTables* tables) {
    if constexpr (coded) {
      std::memcpy(high_, tables->high, sizeof high_);
      std::memcpy(low_, tables->low, sizeof low_);
    }
  }

  FP8KIT_INLINE void operator()(const char* from, Count count, U32& first, U32& last) const {
    if constexpr (coded) {
      const U32 codes = load_first_bytes(from, count);
      join_first_bytes(look_up_bytes(high_, codes), look_up_bytes(low_, codes), count, first, last);
    } else {
      first = load_first_bytes(from, 2 * count);
      last = count > step / 2 ? load_first_bytes(from + step, 2 * count - step) : U32{};
    }
  }

 private:
  U32 high_[4], low_[4];
};

// Four rounds of interleaving transpose a square of words.
FP8KIT_INLINE void store_transposed(const U32* square, float* to) {
  U32 lines[lanes], mixed[lanes];
  FP8KIT_UNROLLED(int line = 0; line < lanes; ++line) lines[line] = square[line];
  FP8KIT_UNROLLED(int round = 0; round < 4; ++round) {
    FP8KIT_UNROLLED(int line = 0; line < lanes / 2; ++line)
    interleave_words(lines[line], lines[line + lanes / 2], mixed + 2 * line);
    FP8KIT_UNROLLED(int line = 0; line < lanes; ++line) lines[line] = mixed[line];
  }
  FP8KIT_UNROLLED(int line = 0; line < lanes; ++line) store(to + line * lanes, lines[line]);
}

template <class Reader>
void pair_along_k(const PairSource& source, float* strip) {
  const Reader read(source.tables);
  for (Count first = 0; first < source.lines; first += lanes, strip += pair_stride) {
    for (Count k = 0; k < source.length; k += Reader::step) {
      U32 squares[2][lanes];
      for (Count line = 0; line < lanes; ++line) {
        const bool exists = first + line < source.lines;
        const char* const from =
            source.data + (exists ? first + line : 0) * source.across + k * Reader::size;
        prefetch<Reader::step * Reader::size>(from, lanes * source.across);
        read(from, exists ? source.length - k : 0, squares[0][line], squares[1][line]);
      }
      for (Count half = 0; half < 2; ++half)
        store_transposed(squares[half], strip + (k / 2 + half * lanes) * lanes);
    }
  }
}

template <class Reader>
void pair_across_k(const PairSource& source, float* strips) {
  const Reader read(source.tables);
  for (Count k = 0; k < source.length; k += 2) {
    for (Count line = 0; line < source.lines; line += Reader::step) {
      const Count count = source.lines - line;
      U32 steps[2][2] = {}, pairs[4];
      FP8KIT_UNROLLED(int step = 0; step < 2; ++step) {
        if (k + step == source.length) break;
        const char* const from = source.data + (k + step) * source.along + line * Reader::size;
        prefetch<Reader::step * Reader::size>(from, 16 * source.along);
        read(from, count, steps[step][0], steps[step][1]);
      }
      interleave_halves(steps[0][0], steps[1][0], pairs);
      interleave_halves(steps[0][1], steps[1][1], pairs + 2);
      FP8KIT_UNROLLED(int part = 0; part < 4; ++part)
      if (part * lanes < count)
        store(strips + (line / lanes + part) * pair_stride + k / 2 * lanes, pairs[part]);
    }
  }
}

inline void make_pairs(const PairSource& whole, float* strips) {
  const PairSource source = whole;  // a local copy, which stores cannot alias
  const auto make = [&](auto coded) {
    using Reader = PairReader<coded.value>;
    if (source.along == Reader::size) return pair_along_k<Reader>(source, strips);
    pair_across_k<Reader>(source, strips);
  };
  source.tables ? make(Known<true>{}) : make(Known<false>{});
}

inline Extent finish_pairs(float* strip, Count length, const float* scales, Count block,
                           Count phase) {
  U16 below_least = U16{} - 1, greatest{};
  U32 products{};
  const Count count = block == 1 ? 2 : 1;  // blocks at a time, which make whole pairs
  for (Count k = 0, end = count * block - phase; k < length; end += count * block) {
    const F32 first = scales ? load<F32>(scales) : F32{};
    const F32 second = scales && count == 2 && k + 1 < length ? load<F32>(scales + lanes) : first;
    for (; k < lesser(end, length); k += 2, strip += lanes) {
      U32 pairs = load<U32>(strip);
      if (scales) {
        const U32 low = as<U32>(as<F32>(pairs << 16) * first);
        const U32 high = as<U32>(as<F32>(pairs & 0xffff0000) * second);
        products |= low | high;
        store(strip, pairs = high | low >> 16);
      }
      const U16 magnitudes = U16(pairs) & 0x7fff, below = magnitudes - 1;  // zero wraps around
      below_least = below < below_least ? below : below_least;
      greatest = magnitudes > greatest ? magnitudes : greatest;
    }
    if (scales) scales += count * lanes;
  }
  if (any_above(products & 0xffff, U32{})) return {1, 0};  // one is too small to be a bfloat16
  std::uint16_t low = 0x7fff, high = 0;
  for (int lane = 0; lane < 2 * lanes; ++lane) {
    low = below_least[lane] < low ? below_least[lane] : low;
    high = greatest[lane] > high ? greatest[lane] : high;
  }
  return {std::uint32_t(low + 1) << 16, std::uint32_t(high) << 16};
}

// After each period the sums are multiplied by their scales and added to the totals.
template <int vectors>
FP8KIT_INLINE void multiply_pair_tile(const PairRun& run, const float* left, const float* right,
                                      F32 (&totals)[pair_tile_rows][pair_tile_strips]) {
  const Count length = run.strips.length;
  for (Count k = 0, end = run.period - run.phase, at_scales = pair_scales; k < length;
       end += run.period, at_scales += lanes) {
    F32 sums[pair_tile_rows][vectors] = {};
#pragma GCC unroll 2
    for (const Count stop = lesser(end, length); k < stop; k += 2) {
      U32 columns[vectors];
      FP8KIT_UNROLLED(int v = 0; v < vectors; ++v)
      columns[v] = load<U32>(right + v * pair_stride + k * (lanes / 2));
      FP8KIT_UNROLLED(int row = 0; row < pair_tile_rows; ++row) {
        const U32 pair = all(load<std::uint32_t>(left + k * (lanes / 2) + row));
        FP8KIT_UNROLLED(int v = 0; v < vectors; ++v) add_products(sums[row][v], pair, columns[v]);
      }
    }
    FP8KIT_UNROLLED(int row = 0; row < pair_tile_rows; ++row)
    FP8KIT_UNROLLED(int v = 0; v < vectors; ++v) {
      const F32 scaled = sums[row][v] * load<F32>(right + v * pair_stride + at_scales);
      totals[row][v] = multiply_add(scaled, every(left[at_scales + row]), totals[row][v]);
    }
    asm("" : "+m"(totals));  // there are no registers for them
  }
}

inline void multiply_pairs(const PairRun& whole) {
  const PairRun run = whole;  // a local copy, which stores cannot alias
  const StripRun& strips = run.strips;
  for (Count column = 0; column < strips.columns; column += pair_tile_strips * lanes) {
    const Count columns = strips.columns - column;
    const float* const right = strips.right + column / lanes * pair_stride;
    for (Count row = 0; row < strips.rows; row += pair_tile_rows) {
      const Count rows = lesser(Count(pair_tile_rows), strips.rows - row);
      float* const target = strips.sums + row * strips.stride + column;
      for (Count r = 0; r < rows; ++r)
        prefetch<(pair_tile_strips + 1) * sizeof(F32)>(reinterpret_cast<char*>(target),
                                                       r * strips.stride * 4);
      with_count<pair_tile_strips>((columns + lanes - 1) / lanes, [&](auto vectors) FP8KIT_LAMBDA {
        F32 totals[pair_tile_rows][pair_tile_strips];
        FP8KIT_UNROLLED(int r = 0; r < pair_tile_rows; ++r)
        FP8KIT_UNROLLED(int v = 0; v < vectors.value; ++v) totals[r][v] = opaque(F32{});
        multiply_pair_tile<vectors.value>(run, strips.left + row, right, totals);
        for (Count r = 0; r < rows; ++r) {
          FP8KIT_UNROLLED(int v = 0; v < vectors.value; ++v) {
            char* const place = reinterpret_cast<char*>(target + r * strips.stride + v * lanes);
            const Count bytes = (columns - v * lanes) * 4;
            F32 sum = totals[r][v];
            if (strips.accumulate) sum += F32(load_first_bytes(place, bytes));
            store_first_bytes(place, bytes, U32(sum));
          }
        }
      });
    }
  }
}
#else
constexpr decltype(Kernels::make_pairs) make_pairs = nullptr;
constexpr decltype(Kernels::finish_pairs) finish_pairs = nullptr;
constexpr decltype(Kernels::multiply_pairs) multiply_pairs = nullptr;
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
