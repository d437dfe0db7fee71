// Widens lines of codes or of 16-bit floats in registers, and uses each vector at once.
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
template <int count, class Reader, class Use>
FP8KIT_INLINE bool read_lines(const LineRun& whole, Lines lines, Use use) {
  const LineRun run = whole;  // a local copy, which stores cannot alias
  Reader read(run.format);
  const Count stride = lines.apart * run.stride, ahead = run.prefetch;
  const char* const codes = run.codes + lines.first * run.stride;
  for (Count at = 0, block = 0; at < run.length; ++block) {
    F32 scales[count];
    FP8KIT_UNROLLED(int line = 0; line < count; ++line)
    scales[line] = read.gain() * run.scales[lines[line]][block];
    for (const Count end = lesser((block + 1) * run.block - run.phase, run.length); at < end;
         at += Reader::step) {
      FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
        const char* const from = codes + line * stride + at * Reader::size;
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
[[gnu::noinline]] bool dot_one_row(const LineRun& run, Lines lines, const FloatRows x) {
  F32 sums[count] = {}, part = {};
  const bool plain = read_lines<count, Reader>(
      run, lines, [&](int line, Count at, Count within, F32 values, F32 scale) FP8KIT_LAMBDA {
        const F32 left = load<F32>(x.values + at + within);
        part = within ? multiply_add(left, values, part) : left * values;
        if (within + lanes == Reader::step) sums[line] = multiply_add(part, scale, sums[line]);
      });
  FP8KIT_UNROLLED(int line = 0; line < count; ++line)
  x.sums[lines[line]] += sum_of_lanes(sums[line]);
  return plain;
}

#ifdef FP8KIT_BYTE_LOOKUP
template <int count>
[[gnu::noinline]] bool dot_half_blocks(const LineRun& whole, Lines lines, const FloatRows x) {
  const LineRun run = whole;  // a local copy, which stores cannot alias
  const TableReader read(run.format);
  F32 sums[count][2] = {}, part = {};
  for (Count at = 0, block = 0; at < run.length; at += TableReader::step, block += 2) {
    FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
      const char* const from = run.codes + lines[line] * run.stride + at;
      prefetch<1>(from, run.prefetch);
      read(from, [&](Count within, F32 values) FP8KIT_LAMBDA {
        const F32 left = load<F32>(x.values + at + within);
        const Count half = within / line_step;
        if (within % line_step == 0) return void(part = left * values);
        sums[line][half] =
            multiply_add(multiply_add(left, values, part),
                         every(run.scales[lines[line]][block + half]), sums[line][half]);
      });
    }
  }
  FP8KIT_UNROLLED(int line = 0; line < count; ++line)
  x.sums[lines[line]] += sum_of_lanes(sums[line][0] + sums[line][1]);
  return true;
}
#endif

// A reader's gain is at most 2^15 for these biases.
inline bool can_scale_sums(const LineRun& run) {
  return run.format.bias >= 0 && are_moderate(run.scales[0], run.scale_count);
}

template <int rows, int count, class Reader>
[[gnu::noinline]] bool dot_rows_and_lines(const LineRun& run, Lines lines,
                                          const FloatRows& all_rows, Count first_row) {
  const float* const x = all_rows.values + first_row * all_rows.stride;
  const Count stride = all_rows.stride;
  constexpr int chains = rows * count > 4 ? 1 : 2;  // enough sums to cover their latency
  F32 sums[rows][count][chains] = {};
  const bool plain = read_lines<count, Reader>(
      run, lines, [&](int line, Count at, Count within, F32 values, F32 scale) FP8KIT_LAMBDA {
        if (Reader::size == 1) values *= scale;
        FP8KIT_UNROLLED(int r = 0; r < rows; ++r) {
          F32& sum = sums[r][line][within / lanes % chains];
          sum = multiply_add(load<F32>(x + r * stride + at + within), values, sum);
        }
      });
  FP8KIT_UNROLLED(int r = 0; r < rows; ++r)
  FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
    const F32(&parts)[chains] = sums[r][line];
    all_rows.sums[(first_row + r) * all_rows.sums_stride + lines[line]] +=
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
  return read_lines<count, HalvesReader>(
      run, {first, 1}, [&](int line, Count at, Count within, F32 values, F32 scale) FP8KIT_LAMBDA {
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

// Calls `body(number of lines, lines)` for `most` lines at a time, and for each of the rest. They
// lie far apart, since memory serves several distant streams faster than one.
template <int most, class Body>
FP8KIT_INLINE bool for_distant_lines(const LineRun& run, Body body) {
  const Count apart = run.lines / most;
  for (Count first = 0; first < apart; ++first)
    if (!body(Known<most>{}, Lines{first, apart})) return false;
  for (Count first = most * apart; first < run.lines; ++first)
    if (!body(Known<1>{}, Lines{first, 0})) return false;
  return true;
}

// Calls `body(number of lines, first line)` for two neighbours at a time, and for the rest.
template <class Body>
FP8KIT_INLINE bool for_neighbours(const LineRun& run, Body body) {
  for (Count first = 0; first < run.lines; first += 2)
    if (!with_count<2>(run.lines - first,
                       [&](auto count) FP8KIT_LAMBDA { return body(count, first); }))
      return false;
  return true;
}

// Calls `body` with a null pointer to the usual reader of the lines, or returns false.
template <class Body>
FP8KIT_INLINE bool with_reader(const LineRun& run, Body body) {
  if (run.type == Type::bfloat16) return body(static_cast<WideReader<Type::bfloat16>*>(nullptr));
  if (run.type == Type::float16) return body(static_cast<WideReader<Type::float16>*>(nullptr));
  return HalvesReader::takes(run.format) && body(static_cast<HalvesReader*>(nullptr));
}

// Calls `body(number of rows, number of lines, lines, first row)`. More rows than the registers
// hold take turns, while the lines are in the first-level cache.
template <class Body>
FP8KIT_INLINE bool for_rows_and_lines(const LineRun& run, Count all_rows, Body body) {
  const Count turns = (all_rows + most_fused_rows - 1) / most_fused_rows;
  return for_distant_lines<registers / 8>(run, [&](auto count, Lines lines) FP8KIT_LAMBDA {
    bool plain = true;
    for (Count turn = 0; turn < turns; ++turn) {
      const Count first = turn * all_rows / turns, end = (turn + 1) * all_rows / turns;
      plain &= with_count<most_fused_rows>(
          end - first, [&](auto rows) FP8KIT_LAMBDA { return body(rows, count, lines, first); });
    }
    return plain;
  });
}

#ifdef FP8KIT_TINY_ROW
inline bool dot_tiny_lines(const LineRun& run, const FloatRows& x) {
  const auto dot = [&](auto rows, auto count, Lines lines, Count first) FP8KIT_LAMBDA {
    return run.block == line_step
               ? dot_tiny_rows<rows.value, count.value, true>(run, lines, x, first)
               : dot_tiny_rows<rows.value, count.value, false>(run, lines, x, first);
  };
  if (x.count > 2) return for_rows_and_lines(run, x.count, dot);
  return for_distant_lines<dot_lines>(run, [&](auto count, Lines lines) FP8KIT_LAMBDA {
    return x.count == 1 ? dot(Known<1>{}, count, lines, 0) : dot(Known<2>{}, count, lines, 0);
  });
}
#endif

template <class Reader>
bool dot_lines_with(Reader*, const LineRun& run, const FloatRows& x) {
  if (x.count == 1 && can_scale_sums(run))
    return for_distant_lines<dot_lines>(run, [&](auto count, Lines lines) FP8KIT_LAMBDA {
#ifdef FP8KIT_BYTE_LOOKUP
      if (Reader::size == 1 && TableReader::takes(run))
        return TableReader::has_half_blocks(run)
                   ? dot_half_blocks<count.value>(run, lines, x)
                   : dot_one_row<count.value, TableReader>(run, lines, x);
#endif
      return dot_one_row<count.value, Reader>(run, lines, x);
    });
  return for_rows_and_lines(
      run, x.count, [&](auto rows, auto count, Lines lines, Count first) FP8KIT_LAMBDA {
        return dot_rows_and_lines<rows.value, count.value, Reader>(run, lines, x, first);
      });
}

inline bool multiply_lines(const LineRun& run, const FloatRows& x, bool along_k) {
#ifdef FP8KIT_TINY_ROW
  if (x.magnified && can_scale_sums(run)) return dot_tiny_lines(run, x);
#endif
  if (along_k)
    return with_reader(run,
                       [&](auto* reader) FP8KIT_LAMBDA { return dot_lines_with(reader, run, x); });
  if (run.type != Type::code || !HalvesReader::takes(run.format)) return false;
  return with_count<most_fused_rows>(x.count, [&](auto rows) FP8KIT_LAMBDA {
    constexpr int known = rows.value;
    return for_neighbours(run, [&](auto count, Count first) FP8KIT_LAMBDA {
      return mix_lines_of<known, count.value>(run, first, x);
    });
  });
}

template <class Reader>
bool widen_lines_with(Reader*, const LineRun& run, float* panel) {
  return for_neighbours(run, [&](auto count, Count first) FP8KIT_LAMBDA {
    return read_lines<count.value, Reader>(
        run, {first, 1},
        [&](int line, Count at, Count within, F32 values, F32 scale) FP8KIT_LAMBDA {
          store(panel + (first + line) * panel_stride + at + within, values * scale);
        });
  });
}

inline bool widen_lines(const LineRun& run, float* panel) {
  return with_reader(
      run, [&](auto* reader) FP8KIT_LAMBDA { return widen_lines_with(reader, run, panel); });
}
#else
inline bool multiply_lines(const LineRun&, const FloatRows&, bool) { return false; }
inline bool widen_lines(const LineRun&, float*) { return false; }
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
