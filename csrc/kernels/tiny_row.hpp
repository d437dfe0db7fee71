// A few rows times lines of codes that are never converted, which is the quickest way with AVX2.
//
// A code's fields are moved to their places in a float32, and its bias is left as it is. The values
// are then tiny, and out of order, so the rows are magnified and reordered to match. Subnormal
// codes become subnormal floats, which AMD's CPUs multiply at full speed and Intel's do not.
#pragma once

#include "readers.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_TINY_ROW
// The row makes up for all but this power of two, which is what `are_moderate` allows for.
constexpr int tiny_exponent = 15;

inline bool magnify_row(const Format& format, const float* row, Count length, float* to) {
  if (!__builtin_cpu_is("amd") || !Halves::takes(format) || has_lone_nan(format) || format.bias < 0)
    return false;
  const F32 factor = as<F32>(all((2 * 127 - format.bias - tiny_exponent) << 23));
  U32 largest = {};
  for (Count at = 0; at + line_step <= length; at += line_step) {
    for (Count part = 0; part < 4; ++part) {
      F32 values{};
      for (Count lane = 0; lane < lanes; ++lane) values[lane] = row[at + 4 * lane + part];
      store(to + at + part * lanes, values * factor);
      largest = greater(largest, magnitude_of(values * factor));
    }
  }
  return !any_above(largest, all(float32_max));
}

// With `single`, each block is one step. Returns false if a code is NaN or Inf.
template <int rows, int count, bool single>
[[gnu::noinline]] bool dot_tiny_rows(const LineRun& run, Lines lines, const FloatRows& x,
                                     Count first_row) {
  const U16 even_shift = opaque(splat<U16>(std::uint16_t(1 << run.format.exponent_bits)));
  const U16 odd_shift = even_shift << 8, mask = even_shift * 127 | 0x8000;
  const U32 top = opaque(all(0xffff0000));
  const Count stride = lines.apart * run.stride, ahead = run.prefetch, length = run.length;
  const Count x_stride = x.stride;
  const char* codes = run.codes + lines.first * run.stride;
  const float* row = x.magnified + first_row * x_stride;
  U8 highest = {};
  F32 sums[rows][count] = {};
  for (Count at = 0, block = 0; at < length; ++block) {
    const Count end = single ? at + line_step : lesser((block + 1) * run.block - run.phase, length);
    F32 parts[rows][count] = {};
    for (; at < end; at += line_step, codes += line_step, row += line_step) {
      FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
        prefetch<1>(codes + line * stride, ahead);
        const U8 group = load<U8>(codes + line * stride);
        highest = greater(highest, U8(group + group));  // without the sign
        const U32 even = as<U32>(U16(multiply_int8(group, even_shift) & mask));
        const U32 odd = as<U32>(U16(multiply_int8(group, odd_shift) & mask));
        const U32 values[4] = {even << 16, odd << 16, even & top, odd & top};
        if (rows > 1) asm volatile("" : "+r"(row));  // there are no registers to keep the rows in
        FP8KIT_UNROLLED(int i = 0; i < 4; ++i)
        FP8KIT_UNROLLED(int r = 0; r < rows; ++r) {
          F32& part = parts[r][line];
          part = multiply_add(as<F32>(values[i]), load<F32>(row + r * x_stride + i * lanes), part);
        }
      }
    }
    FP8KIT_UNROLLED(int line = 0; line < count; ++line)
    FP8KIT_UNROLLED(int r = 0; r < rows; ++r)
    sums[r][line] =
        multiply_add(parts[r][line], every(run.scales[lines[line]][block]), sums[r][line]);
  }
  FP8KIT_UNROLLED(int line = 0; line < count; ++line)
  FP8KIT_UNROLLED(int r = 0; r < rows; ++r)
  x.sums[(first_row + r) * x.sums_stride + lines[line]] +=
      sum_of_lanes(sums[r][line]) * (1 << tiny_exponent);
  return !any(highest > bytes(2 * run.format.max_code()));
}
#else
inline bool magnify_row(const Format&, const float*, Count, float*) { return false; }
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
