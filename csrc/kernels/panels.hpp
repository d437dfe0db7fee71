// Rows of floats times a panel of dequantized lines, with a block of sums held in registers.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

template <int rows>
FP8KIT_INLINE void dot_rows(const FloatRows& x, Count row, const float* panel, Count length) {
  const float* const values = x.values + row * x.stride;
  F32 sums[rows][dot_lines] = {};
  for (Count k = 0; k < length; k += lanes) {
    F32 left[rows];
    FP8KIT_UNROLLED(int r = 0; r < rows; ++r) left[r] = load<F32>(values + r * x.stride + k);
    FP8KIT_UNROLLED(int line = 0; line < dot_lines; ++line) {
      const F32 right = load<F32>(panel + line * panel_stride + k);
      FP8KIT_UNROLLED(int r = 0; r < rows; ++r)
      sums[r][line] = multiply_add(left[r], right, sums[r][line]);
    }
  }
  FP8KIT_UNROLLED(int r = 0; r < rows; ++r)
  FP8KIT_UNROLLED(int line = 0; line < dot_lines; ++line)
  x.sums[(row + r) * x.sums_stride + line] += sum_of_lanes(sums[r][line]);
}

inline void dot_panel(const FloatRows& x, const float* panel, Count length) {
  for (Count row = 0; row < x.count; row += 3)
    with_count<3>(x.count - row,
                  [&](auto rows) FP8KIT_LAMBDA { dot_rows<rows.value>(x, row, panel, length); });
}

constexpr int mixed_vectors = 3;

template <int rows>
FP8KIT_INLINE void mix_rows(const FloatRows& x, Count row, Count column, const float* panel,
                            Count lines) {
  const float* const values = x.values + row * x.stride;
  float* const target = x.sums + row * x.sums_stride + column;
  F32 sums[rows][mixed_vectors];
  FP8KIT_UNROLLED(int r = 0; r < rows; ++r)
  FP8KIT_UNROLLED(int v = 0; v < mixed_vectors; ++v)
  sums[r][v] = load<F32>(target + r * x.sums_stride + v * lanes);
#pragma GCC unroll 4
  for (Count k = 0; k < lines; ++k) {
    F32 right[mixed_vectors];
    FP8KIT_UNROLLED(int v = 0; v < mixed_vectors; ++v)
    right[v] = load<F32>(panel + k * panel_stride + column + v * lanes);
    FP8KIT_UNROLLED(int r = 0; r < rows; ++r) {
      const F32 left = every(values[r * x.stride + k]);
      FP8KIT_UNROLLED(int v = 0; v < mixed_vectors; ++v)
      sums[r][v] = multiply_add(left, right[v], sums[r][v]);
    }
  }
  FP8KIT_UNROLLED(int r = 0; r < rows; ++r)
  FP8KIT_UNROLLED(int v = 0; v < mixed_vectors; ++v)
  store(target + r * x.sums_stride + v * lanes, sums[r][v]);
}

inline void mix_panel(const FloatRows& whole, const float* panel, Count lines, Count length) {
  const FloatRows x = whole;  // a local copy, which the stores cannot alias
  for (Count column = 0; column < length; column += mixed_vectors * lanes)
    for (Count row = 0; row < x.count; row += 4)
      with_count<4>(x.count - row, [&](auto rows) FP8KIT_LAMBDA {
        mix_rows<rows.value>(x, row, column, panel, lines);
      });
}

}  // namespace fp8kit::core::FP8KIT_ISA
