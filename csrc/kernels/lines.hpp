// Dequantizes lines of codes in registers, and uses each vector at once.
//
// This fast path does not clamp, and only reports NaN or Inf codes: the caller then starts over.
#pragma once

#include "panels.hpp"
#include "readers.hpp"
#include "tiny_row.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// Scaling a sum keeps the bound if no scaled value would underflow, and no scale magnifies an
// unscaled product's underflow (2^-150) to the 2^-126 that the bound allows. The values must be at
// least 2^-24.
inline bool are_moderate(const float* scales, Count count) {
  int moderate = 1;
  for (Count at = 0; at < count; ++at)
    moderate &= (scales[at] >= 0x1p-100f) & (scales[at] <= 0x1p8f);
  return moderate;
}

#ifdef FP8KIT_VECTOR_BYTES
// Calls `use(line, position, within, values, scale)` for `count` lines side by side.
template <int count, class Reader = HalvesReader, class Use>
FP8KIT_INLINE bool read_lines(const LineRun& whole, Count first, Use use) {
  const LineRun run = whole;  // a local copy, which stores cannot alias
  Reader read(run.format);
  const Count stride = run.stride, ahead = run.prefetch;
  const char* const codes = run.codes + first * stride;
  for (Count at = 0, block = 0; at < run.length; ++block) {
    F32 scales[count];
    FP8KIT_UNROLLED(int line = 0; line < count; ++line)
    scales[line] = read.gain() * run.scales[first + line][block];
    for (const Count end = lesser((block + 1) * run.block - run.phase, run.length); at < end;
         at += Reader::step) {
      FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
        const char* const from = codes + line * stride + at;
        prefetch<1>(from, ahead);
        read(from, [&](Count within, F32 values)
                       FP8KIT_LAMBDA { use(line, at, within, values, scales[line]); });
      }
    }
  }
  return !read.misread();
}

// One row saves multiplications by scaling the sum of each step, instead of each value.
template <int count, class Reader>
[[gnu::noinline]] bool dot_one_row(const LineRun& run, Count first, const FloatRows x) {
  F32 sums[count] = {}, part = {};
  const bool plain = read_lines<count, Reader>(
      run, first, [&](int line, Count at, Count within, F32 values, F32 scale) FP8KIT_LAMBDA {
        const F32 left = load<F32>(x.values + at + within);
        part = within ? multiply_add(left, values, part) : left * values;
        if (within + lanes == Reader::step) sums[line] = multiply_add(part, scale, sums[line]);
      });
  FP8KIT_UNROLLED(int line = 0; line < count; ++line)
  x.sums[first + line] += sum_of_lanes(sums[line]);
  return plain;
}

#ifdef FP8KIT_BYTE_LOOKUP
template <int count>
[[gnu::noinline]] bool dot_half_blocks(const LineRun& whole, Count first, const FloatRows x) {
  const LineRun run = whole;  // a local copy, which stores cannot alias
  const TableReader read(run.format);
  F32 sums[count][2] = {}, part = {};
  for (Count at = 0, block = 0; at < run.length; at += TableReader::step, block += 2) {
    FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
      const char* const from = run.codes + (first + line) * run.stride + at;
      prefetch<1>(from, run.prefetch);
      read(from, [&](Count within, F32 values) FP8KIT_LAMBDA {
        const F32 left = load<F32>(x.values + at + within);
        const Count half = within / line_step;
        if (within % line_step == 0) return void(part = left * values);
        sums[line][half] =
            multiply_add(multiply_add(left, values, part),
                         every(run.scales[first + line][block + half]), sums[line][half]);
      });
    }
  }
  FP8KIT_UNROLLED(int line = 0; line < count; ++line)
  x.sums[first + line] += sum_of_lanes(sums[line][0] + sums[line][1]);
  return true;
}
#endif

// A reader's gain is at most 2^15 for these biases.
inline bool can_scale_sums(const LineRun& run) {
  return run.format.bias >= 0 && are_moderate(run.scales[0], run.scale_count);
}

template <int rows, int count>
[[gnu::noinline]] bool dot_lines_of(const LineRun& run, Count first, const FloatRows& x) {
  constexpr int chains = rows * count > 4 ? 1 : 2;  // enough sums to cover their latency
  F32 sums[rows][count][chains] = {};
  const bool plain = read_lines<count>(
      run, first, [&](int line, Count at, Count within, F32 values, F32 scale) FP8KIT_LAMBDA {
        FP8KIT_UNROLLED(int r = 0; r < rows; ++r) {
          F32& sum = sums[r][line][within / lanes % chains];
          sum = multiply_add(load<F32>(x.values + r * x.stride + at + within), values * scale, sum);
        }
      });
  FP8KIT_UNROLLED(int r = 0; r < rows; ++r)
  FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
    const F32(&parts)[chains] = sums[r][line];
    x.sums[r * x.sums_stride + first + line] +=
        sum_of_lanes(chains == 1 ? parts[0] : parts[0] + parts[chains - 1]);
  }
  return plain;
}

template <int rows, int count>
[[gnu::noinline]] bool mix_lines_of(const LineRun& run, Count first, const FloatRows x) {
  F32 left[rows][count];
  FP8KIT_UNROLLED(int r = 0; r < rows; ++r)
  FP8KIT_UNROLLED(int line = 0; line < count; ++line)
  left[r][line] = every(x.values[r * x.stride + first + line]);
  F32 right[count][line_step / lanes];
  return read_lines<count>(
      run, first, [&](int line, Count at, Count within, F32 values, F32 scale) FP8KIT_LAMBDA {
        right[line][within / lanes] = values * scale;
        if (line < count - 1) return;
        FP8KIT_UNROLLED(int r = 0; r < rows; ++r) {
          float* const target = x.sums + r * x.sums_stride + at + within;
          F32 sum = load<F32>(target);
          FP8KIT_UNROLLED(int each = 0; each < count; ++each)
          sum = multiply_add(left[r][each], right[each][within / lanes], sum);
          store(target, sum);
        }
      });
}

// Calls `body(number of lines, first line)` for `most` lines at a time, and for the rest.
template <int most = 2, class Body>
FP8KIT_INLINE bool for_lines(const LineRun& run, Body body) {
  if (!HalvesReader::takes(run.format)) return false;
  for (Count first = 0; first < run.lines; first += most)
    if (!with_count<most>(run.lines - first,
                          [&](auto count) FP8KIT_LAMBDA { return body(count, first); }))
      return false;
  return true;
}

inline bool multiply_lines(const LineRun& run, const FloatRows& x, bool along_k) {
#ifdef FP8KIT_TINY_ROW
  if (x.magnified && can_scale_sums(run))
    return for_lines<dot_lines>(run, [&](auto count, Count first) FP8KIT_LAMBDA {
      return run.block == line_step ? dot_tiny_row<count.value, true>(run, first, x)
                                    : dot_tiny_row<count.value, false>(run, first, x);
    });
#endif
  if (along_k && x.count == 1 && can_scale_sums(run))
    return for_lines(run, [&](auto count, Count first) FP8KIT_LAMBDA {
#ifdef FP8KIT_BYTE_LOOKUP
      if (TableReader::takes(run))
        return TableReader::has_half_blocks(run)
                   ? dot_half_blocks<count.value>(run, first, x)
                   : dot_one_row<count.value, TableReader>(run, first, x);
#endif
      return dot_one_row<count.value, HalvesReader>(run, first, x);
    });
  return with_count<most_fused_rows>(x.count, [&](auto rows) FP8KIT_LAMBDA {
    constexpr int known = rows.value;
    return for_lines(run, [&](auto count, Count first) FP8KIT_LAMBDA {
      return along_k ? dot_lines_of<known, count.value>(run, first, x)
                     : mix_lines_of<known, count.value>(run, first, x);
    });
  });
}

inline bool widen_lines(const LineRun& run, float* panel) {
  return for_lines(run, [&](auto count, Count first) FP8KIT_LAMBDA {
    return read_lines<count.value>(
        run, first, [&](int line, Count at, Count within, F32 values, F32 scale) FP8KIT_LAMBDA {
          store(panel + (first + line) * panel_stride + at + within, values * scale);
        });
  });
}
#else
inline bool multiply_lines(const LineRun&, const FloatRows&, bool) { return false; }
inline bool widen_lines(const LineRun&, float*) { return false; }
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
