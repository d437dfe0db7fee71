// The matrix of codes is read once, in the order of its memory. A line is a contiguous row of it:
// a column of the result where lines run along K, and one step of K where they do not.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "../environment.hpp"
#include "../grid.hpp"
#include "../pool.hpp"
#include "../scratch.hpp"
#include "product.hpp"

namespace fp8kit::core {
namespace {

constexpr Count least_task = 128 << 10;  // codes
constexpr Count most_lines = 64;         // widened or multiplied at a time
constexpr Count longest_fused = 16384;
constexpr Count most_columns = 4096;  // in a task

// What all tasks share: the choice of path, and a packed copy of the float32 rows.
struct Plan {
  Plan(const Product& product, const Kernels& kernels) : product(product), kernels(kernels) {
    // Aligned, padded with zeros, and apart by a distance that spreads over the cache's sets.
    x = packed.reserve(product.rows * x_stride);
    for (Count row = 0; row < product.rows; ++row)
      std::memcpy(x + row * x_stride, product.factors[0].data + row * product.factors[0].strides[0],
                  product.depth * 4);
    if (product.rows == 1 && along_k && has_whole_groups) {
      const DefaultFloatingPoint environment;
      magnified = magnified_memory.reserve(product.depth);
      if (!kernels.magnify_row(format, x, product.depth, magnified)) magnified = nullptr;
    }
  }

  const Product& product;
  const Kernels& kernels;
  const Factor& w = product.factors[1];
  const Format& format = product.settings.formats[1];
  const ScaleType scale_type = product.settings.scale_types[1];
  const bool along_k = product.settings.along_k;
  const int across = !along_k;  // the axis that counts lines
  const Count block = w.block[along_k];
  const bool has_whole_groups =
      !product.settings.packed &&
      (block % line_step == 0 || block >= (along_k ? product.depth : product.columns));
  const bool is_fused = product.rows <= most_fused_rows;
  const Count x_stride = round_up(product.depth, 32) + 16;
  Scratch<float> packed, magnified_memory;
  float *x, *magnified = nullptr;
};

// Computes some columns of the result, over all of K.
class Task {
 public:
  Task(const Plan& plan, Span columns) : plan_(plan), columns_(columns) {}

  unsigned run() {
    // The shortcut gives NaN or Inf wherever it could be wrong.
    if (!(plan_.has_whole_groups && sum(true) && is_finite())) sum(false);
    for (Count row = 0; row < plan_.product.rows; ++row) {
      float* const result = plan_.product.result + row * plan_.product.columns + columns_.start;
      for (Count at = 0; at < columns_.size; ++at) result[at] += sums_[row * sums_stride_ + at];
    }
    return findings_;
  }

 private:
  bool sum(bool shortcut) {
    sums_ = sums_scratch_.zeroed(plan_.product.rows * sums_stride_);
    const Span depth{0, plan_.product.depth};
    const Span lines = plan_.along_k ? columns_ : depth, length = plan_.along_k ? depth : columns_;
    const Span head{length.start, shortcut ? length.size / line_step * line_step : 0};
    return sum(lines, head, true) && sum(lines, {head.end(), length.size - head.size}, false);
  }

  bool sum(Span all_lines, Span length, bool shortcut) {
    const bool fused = shortcut && plan_.is_fused;
    const Count lines_at_once = plan_.along_k && !fused ? dot_lines : most_lines;
    return for_each_piece(length, fused ? longest_fused : panel_length, [&](Span piece) {
      return for_each_piece(all_lines, lines_at_once, [&](Span lines) {
        const Span k = plan_.along_k ? piece : lines, columns = plan_.along_k ? lines : piece;
        const FloatRows x{
            plan_.x + k.start,  plan_.x_stride,
            plan_.product.rows, sums_ + (columns.start - columns_.start),
            sums_stride_,       plan_.magnified ? plan_.magnified + k.start : nullptr};
        if (fused)
          return plan_.kernels.multiply_lines(
              line_run(lines, piece, plan_.magnified ? dot_lines : 2), x, plan_.along_k);
        float* const panel = panel_.reserve(lines_at_once * panel_stride);
        if (!shortcut)
          dequantize(lines, piece, panel);
        else if (!plan_.kernels.widen_lines(line_run(lines, piece, dot_lines), panel))
          return false;
        multiply_panel(x, panel, lines.size, piece.size);
        return true;
      });
    });
  }

  // The kernels work in whole vectors, so what lies just past the end must be zero.
  void multiply_panel(const FloatRows& x, float* panel, Count lines, Count length) const {
    for (Count line = 0; line < lines && length < panel_length; ++line)
      std::fill_n(panel + line * panel_stride + length, std::min<Count>(48, panel_length - length),
                  0.0f);
    if (plan_.along_k) return plan_.kernels.dot_panel(x, panel, length);
    plan_.kernels.mix_panel(x, panel, lines, length);
  }

  const char* codes_at(Count line, Count at) const {
    return plan_.w.data + line * plan_.w.strides[plan_.across] + at;
  }

  const char* scales_at(Count line, Count at) const {
    const Count row = line / plan_.w.block[plan_.across];
    return plan_.w.scales + row * plan_.w.scale_strides[plan_.across] +
           at / plan_.block * plan_.scale_type.size();
  }

  LineRun line_run(Span lines, Span piece, Count lines_ahead) {
    const Count phase = piece.start % plan_.block,
                blocks = divide_up(phase + piece.size, plan_.block);
    float* const scales = scales_.reserve(most_lines * blocks);
    const char* previous = nullptr;
    Count used = 0;
    for (Count line = 0; line < lines.size; ++line) {
      const char* const stored = scales_at(lines.start + line, piece.start);
      if (stored != previous) {
        plan_.kernels.spread(stored, plan_.scale_type, 0, 1, blocks, scales + used);
        used += blocks;
      }
      line_scales_[line] = scales + used - blocks;
      previous = stored;
    }
    const Count stride = plan_.w.strides[plan_.across];
    return {plan_.format, codes_at(lines.start, piece.start),
            stride,       lines.size,
            piece.size,   line_scales_,
            used,         plan_.block,
            phase,        lines_ahead * stride};
  }

  void dequantize(Span lines, Span piece, float* panel) {
    float* const factors = factors_.reserve(panel_length);
    char unpacked[panel_length];
    const char* previous = nullptr;
    for (Count line = 0; line < lines.size; ++line) {
      const char* const stored = scales_at(lines.start + line, piece.start);
      if (stored != previous)
        plan_.kernels.spread(stored, plan_.scale_type, piece.start % plan_.block, plan_.block,
                             piece.size, factors);
      previous = stored;
      char* const target = reinterpret_cast<char*>(panel + line * panel_stride);
      const char* codes = unpacked;
      if (plan_.product.settings.packed)
        plan_.kernels.unpack(codes_at(lines.start + line, piece.start / 2), piece.size, unpacked);
      else
        codes = codes_at(lines.start + line, piece.start);
      findings_ |=
          plan_.kernels.decode(plan_.format, {codes, factors, target, Type::float32, piece.size});
    }
  }

  bool is_finite() const {
    int nonfinite = 0;
    for (Count row = 0; row < plan_.product.rows; ++row)
      for (Count at = 0; at < columns_.size; ++at)
        nonfinite |= !std::isfinite(sums_[row * sums_stride_ + at]);
    return !nonfinite;
  }

  const Plan& plan_;
  const Span columns_;
  const Count sums_stride_ = round_up(columns_.size + 48, 32) + 16;
  unsigned findings_ = 0;
  Scratch<float> sums_scratch_, panel_, scales_, factors_;
  float* sums_ = nullptr;
  const float* line_scales_[most_lines];
};

}  // namespace

unsigned multiply_few_rows(const Product& product, const Kernels& kernels, int threads) {
  const Plan plan(product, kernels);
  // The order of each sum does not depend on how the columns are shared out, as long as that is
  // in whole groups.
  const Count least =
      plan.along_k ? std::max<Count>(256, least_task / product.depth)
                   : std::max(divide_up(product.columns, threads), least_task / product.depth);
  const Count most = plan.along_k || plan.is_fused ? most_columns : panel_length;
  const Count width = std::min(round_up(least, 2 * line_step), most);
  std::atomic<unsigned> findings{0};
  run_tasks(divide_up(product.columns, width), threads, [&](Count task) {
    const DefaultFloatingPoint environment;
    findings |= Task(plan, {task * width, std::min(width, product.columns - task * width)}).run();
  });
  return findings;
}

}  // namespace fp8kit::core
