// Dequantizes lines of codes in registers, and uses each vector at once.
//
// This is a shortcut: it says whether it met NaN or Inf among the codes, and it does not clamp.
#pragma once

#include "halves.hpp"
#include "panels.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_VECTOR_BYTES
constexpr Count group_bytes = Count(sizeof(U8)) < line_step ? sizeof(U8) : line_step;
using Group = std::uint8_t __attribute__((vector_size(group_bytes)));

// Calls `use(line, position, values)` for `count` lines side by side.
template <int count, class Use>
FP8KIT_INLINE bool read_lines(const LineRun& whole, Count first, Use use) {
  const LineRun run = whole;  // a local copy, which stores cannot alias
  const Format& format = run.format;
  const Halves halves = opaque(Halves(format));
  // This brings the codes of NaN and Inf to the top of the bytes.
  const bool lone_nan = format.nan == Nan::negative_zero;
  const Group flip = opaque(splat<Group>(std::uint8_t(lone_nan ? 127 : 0)));
  const Group fill = opaque(splat<Group>(std::uint8_t(lone_nan ? 0 : 128)));
  Group highest = {};

  const Count stride = run.stride, ahead = run.prefetch;
  const char* const codes = run.codes + first * stride;
  for (Count at = 0, block = 0; at < run.length; ++block) {
    F32 scales[count];
    FP8KIT_UNROLLED(int line = 0; line < count; ++line)
    scales[line] = halves.gain * run.scales[first + line][block];
    for (const Count end = lesser((block + 1) * run.block - run.phase, run.length); at < end;
         at += line_step) {
      FP8KIT_UNROLLED(int line = 0; line < count; ++line) {
        const char* const from = codes + line * stride + at;
        prefetch<1>(from, ahead);
        FP8KIT_UNROLLED(Count part = 0; part < line_step; part += sizeof(Group))
        highest = greater(highest, Group((load<Group>(from + part) | fill) ^ flip));
        FP8KIT_UNROLLED(Count part = 0; part < line_step; part += Halves::step)
        halves(from + part, [&](Count within, F32 values) FP8KIT_LAMBDA {
          use(line, at, part + within, values * scales[line]);
        });
      }
    }
  }
  const std::uint8_t highest_finite = lone_nan ? 254 : 128 + format.max_code();
  const Group special = Group(highest > splat<Group>(highest_finite));
  std::uint64_t words[sizeof(Group) / 8], found = 0;
  store(words, special);
  for (const std::uint64_t word : words) found |= word;
  return !found;
}

template <int rows, int count>
[[gnu::noinline]] bool dot_lines_of(const LineRun& run, Count first, const FloatRows& x) {
  constexpr int chains = rows * count > 4 ? 1 : 2;  // enough sums to cover their latency
  F32 sums[rows][count][chains] = {};
  const bool plain = read_lines<count>(
      run, first, [&](int line, Count at, Count within, F32 values) FP8KIT_LAMBDA {
        FP8KIT_UNROLLED(int r = 0; r < rows; ++r) {
          F32& sum = sums[r][line][within / lanes % chains];
          sum = multiply_add(load<F32>(x.values + r * x.stride + at + within), values, sum);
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
  return read_lines<count>(run, first,
                           [&](int line, Count at, Count within, F32 values) FP8KIT_LAMBDA {
                             right[line][within / lanes] = values;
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

// Calls `body(number of lines, first line)` for pairs of lines, and for an odd one.
template <class Body>
FP8KIT_INLINE bool for_lines(const LineRun& run, Body body) {
  if (!Halves::takes(run.format)) return false;
  if (run.format.nan == Nan::negative_zero && run.format.infinity) return false;
  for (Count first = 0; first < run.lines; first += 2)
    if (!with_count<2>(run.lines - first,
                       [&](auto count) FP8KIT_LAMBDA { return body(count, first); }))
      return false;
  return true;
}

inline bool multiply_lines(const LineRun& run, const FloatRows& x, bool along_k) {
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
        run, first, [&](int line, Count at, Count within, F32 values) FP8KIT_LAMBDA {
          store(panel + (first + line) * panel_stride + at + within, values);
        });
  });
}
#else
inline bool multiply_lines(const LineRun&, const FloatRows&, bool) { return false; }
inline bool widen_lines(const LineRun&, float*) { return false; }
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
