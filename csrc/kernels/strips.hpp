// The steps of a large product. A strip holds `strip_lines` lines of a factor side by side: first
// their elements for one step of K, then those for the next.
#pragma once

#include "lines.hpp"
#include "nibbles.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_STRIPS
constexpr Count strip_lines = lanes, strip_stride = strip_stride_for(lanes);
constexpr int tile_rows = registers / 4;

using Part = __m128i;

// The words of a and b, taken in turn.
template <class Word>
FP8KIT_INLINE void interleave(Part a, Part b, Part* to) {
  if (sizeof(Word) == 1) to[0] = _mm_unpacklo_epi8(a, b), to[1] = _mm_unpackhi_epi8(a, b);
  if (sizeof(Word) == 2) to[0] = _mm_unpacklo_epi16(a, b), to[1] = _mm_unpackhi_epi16(a, b);
  if (sizeof(Word) == 4) to[0] = _mm_unpacklo_epi32(a, b), to[1] = _mm_unpackhi_epi32(a, b);
}

// Rounds of interleaving turn lines into a strip, whatever the size of an element.
template <class Word>
void interleave_elements(const char* from, Count stride, Count length, char* to) {
  constexpr Count step = sizeof(Part) / sizeof(Word);
  Count k = 0;
  for (; k + step <= length; k += step) {
    Part lines[strip_lines], mixed[strip_lines];
    FP8KIT_UNROLLED(int line = 0; line < strip_lines; ++line)
    lines[line] = load<Part>(from + line * stride + k * sizeof(Word));
    FP8KIT_UNROLLED(int apart = strip_lines / 2; apart; apart /= 2) {
      FP8KIT_UNROLLED(int line = 0; line < strip_lines / 2; ++line)
      interleave<Word>(lines[line], lines[line + strip_lines / 2], mixed + 2 * line);
      FP8KIT_UNROLLED(int line = 0; line < strip_lines; ++line) lines[line] = mixed[line];
    }
    FP8KIT_UNROLLED(int part = 0; part < strip_lines; ++part)
    store(to + k * strip_lines * sizeof(Word) + part * sizeof(Part), lines[part]);
  }
  for (; k < length; ++k)
    for (int line = 0; line < strip_lines; ++line)
      store(to + (k * strip_lines + line) * sizeof(Word),
            load<Word>(from + line * stride + k * sizeof(Word)));
}

inline void interleave_lines(const char* from, Count size, Count stride, Count length, char* to) {
  if (size == 1) return interleave_elements<std::uint8_t>(from, stride, length, to);
  if (size == 2) return interleave_elements<std::uint16_t>(from, stride, length, to);
  interleave_elements<std::uint32_t>(from, stride, length, to);
}

inline bool widen_packed_strip(const CodeStrip& whole, float* strip) {
  const CodeStrip run = whole;  // a local copy, which stores cannot alias
  const Unpacker unpack(*run.table, 0);
  const F32 quantum = every(run.table->quantum);
  U32 largest = {};
  for (Count k = 0, block = 0; k < run.length; ++block) {
    const F32 scales = load<F32>(run.scales + block * lanes);
    largest = greater(largest, magnitude_of(scales));
    for (const Count end = lesser((block + 1) * run.block - run.phase, run.length); k < end;
         k += 8) {
      U8 multiples[2];
      unpack(load<U32>(run.codes + k / 2 * lanes), multiples);
      FP8KIT_UNROLLED(int at = 0; at < 8; ++at) {
        const I32 multiple = I32(U32(multiples[at % 2]) << (24 - at / 2 * 8)) >> 24;
        store(strip + (k + at) * lanes, to_float(U32(multiple)) * quantum * scales);
      }
    }
  }
  return !any_above(largest, as<U32>(every(0x1p100f)));  // or dequantizing might clamp a value
}

inline bool widen_strip(const CodeStrip& whole, float* strip) {
  if (whole.table) return widen_packed_strip(whole, strip);
  const CodeStrip run = whole;  // a local copy, which stores cannot alias
  constexpr Count step = HalvesReader::step / lanes;
  const Count blocks = (run.phase + run.length - 1) / run.block + 1;
  if (!HalvesReader::takes(run.format) || run.format.bias < 0 || run.length % step ||
      (blocks > 1 && (run.block | run.phase) % step) || !are_moderate(run.scales, blocks * lanes))
    return false;
  HalvesReader read(run.format);
  for (Count k = 0, block = 0; block < blocks; ++block) {
    const F32 scales = read.gain() * load<F32>(run.scales + block * lanes);
    for (const Count end = lesser((block + 1) * run.block - run.phase, run.length); k < end;
         k += step)
      read(run.codes + k * lanes, [&](Count within, F32 values) FP8KIT_LAMBDA {
        store(strip + k * lanes + within, values * scales);
      });
  }
  return !read.misread();
}

template <int vectors>
FP8KIT_INLINE void multiply_tile(const float* left, const float* right, Count length, float* target,
                                 Count stride, bool accumulate) {
  F32 sums[tile_rows][vectors] = {};
  FP8KIT_UNROLLED(int row = 0; row < tile_rows; ++row) {
    __builtin_prefetch(target + row * stride, 1);
    __builtin_prefetch(target + row * stride + vectors * lanes - 1, 1);
  }
#pragma GCC unroll 4
  for (Count at = 0; at < length * lanes; at += lanes) {
    F32 columns[vectors];
    FP8KIT_UNROLLED(int v = 0; v < vectors; ++v)
    columns[v] = load<F32>(right + v * strip_stride + at);
    FP8KIT_UNROLLED(int row = 0; row < tile_rows; ++row) {
      const F32 value = every(left[at + row]);
      FP8KIT_UNROLLED(int v = 0; v < vectors; ++v)
      sums[row][v] = multiply_add(value, columns[v], sums[row][v]);
    }
  }
  FP8KIT_UNROLLED(int row = 0; row < tile_rows; ++row)
  FP8KIT_UNROLLED(int v = 0; v < vectors; ++v) {
    float* const place = target + row * stride + v * lanes;
    store(place, accumulate ? load<F32>(place) + sums[row][v] : sums[row][v]);
  }
}

inline void multiply_strips(const StripRun& whole) {
  const StripRun run = whole;  // a local copy, which stores cannot alias
  constexpr Count width = tile_strips * lanes;
  for (Count column = 0; column < run.columns; column += width) {
    const Count columns = lesser(width, run.columns - column);
    const float* const right = run.right + column / lanes * strip_stride;
    for (Count row = 0; row < run.rows; row += tile_rows) {
      const Count rows = lesser(Count(tile_rows), run.rows - row);
      float* const target = run.sums + row * run.stride + column;
      const bool is_ragged = rows < tile_rows || columns % lanes;
      float spare[tile_rows * width];
      with_count<tile_strips>((columns + lanes - 1) / lanes, [&](auto vectors) FP8KIT_LAMBDA {
        multiply_tile<vectors.value>(run.left + row, right, run.length, is_ragged ? spare : target,
                                     is_ragged ? width : run.stride, run.accumulate && !is_ragged);
      });
      for (Count r = 0; is_ragged && r < rows; ++r) {
        for (Count c = 0; c < columns; ++c) {
          float& sum = target[r * run.stride + c];
          sum = run.accumulate ? sum + spare[r * width + c] : spare[r * width + c];
        }
      }
    }
  }
}
#else
constexpr decltype(Kernels::interleave_lines) interleave_lines = nullptr;
constexpr decltype(Kernels::widen_strip) widen_strip = nullptr;
constexpr decltype(Kernels::multiply_strips) multiply_strips = nullptr;
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
