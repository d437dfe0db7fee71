// The large matrix is read once, in the order of its memory. A line is a contiguous row of it: a
// column of the result where lines run along K, and one step of K where they do not.
#include <atomic>

#include "../environment.hpp"
#include "../pool.hpp"
#include "matrix.hpp"

namespace fp8kit::core {
namespace {

constexpr Count least_task = 128 << 10, most_task = 2 << 20;  // elements of the matrix
constexpr Count mixed_lines = 64;     // steps of K that are widened or multiplied at a time
constexpr Count most_scales = 16384;  // that are widened at a time
constexpr Count longest_fused = 16384;
constexpr Count most_columns = 4096;  // in a task
constexpr Count most_fused = 3 * most_fused_rows;

bool is_contiguous(const Matrix& w, int axis) {
  return w.strides[axis] == size_of(w.type) || w.shape[axis] == 1;
}

// What all tasks share: the choice of path, and the few rows in float32.
struct Plan {
  Plan(const Product& product, Count number, const Kernels& kernels)
      : Plan(product.matrix(0, number), product.matrix(1, number), product.result_of(number),
             kernels) {}

  Plan(const Matrix& left, const Matrix& right, float* result, const Kernels& kernels)
      : kernels(kernels),
        rows(left.shape[0]),
        columns(right.shape[0]),
        depth(left.shape[1]),
        along_k(right.packed || !is_contiguous(right, 0) || (depth > 1 && is_contiguous(right, 1))),
        w(along_k ? right : right.transposed()),
        result(result) {
    const DefaultFloatingPoint environment;
    // Aligned, padded with zeros, and apart by a distance that spreads over the cache's sets.
    x = widened.reserve(rows * x_stride);
    LineReader reader(left, kernels);
    for (Count row = 0; row < rows; ++row)
      findings |= reader.read_values(row, {0, depth}, x + row * x_stride);
    if (!w.packed && !is_contiguous(w, 1)) findings |= found_declined;
    if (is_fused && along_k && has_whole_steps && w.type == Type::code) {
      magnified = magnified_memory.reserve_uncleared(rows * x_stride);
      for (Count row = 0; magnified && row < rows; ++row)
        if (!kernels.magnify_row(w.format, x + row * x_stride, depth, magnified + row * x_stride))
          magnified = nullptr;
    }
  }

  const Kernels& kernels;
  const Count rows, columns, depth;
  const bool along_k;
  const Matrix w;
  float* const result;
  const bool has_whole_steps =
      !w.packed && (w.block[1] % line_step == 0 || w.block[1] >= w.shape[1]);
  const bool is_fused = rows <= (along_k ? most_fused : most_fused_rows);
  const Count x_stride = round_up(depth, 32) + 16;
  Scratch<float> widened, magnified_memory;
  float *x, *magnified = nullptr;
  unsigned findings = 0;
};

// Computes some columns of the result, over all of K.
class Task {
 public:
  Task(const Plan& plan, Span columns) : plan_(plan), columns_(columns) {}

  unsigned run() {
    // The shortcut gives NaN or Inf wherever it could be wrong.
    if (!(plan_.has_whole_steps && sum(true) && is_finite())) sum(false);
    for (Count row = 0; row < plan_.rows; ++row)
      std::copy_n(sums_ + row * sums_stride_, columns_.size,
                  plan_.result + row * plan_.columns + columns_.start);
    return findings_;
  }

 private:
  bool sum(bool shortcut) {
    sums_ = sums_scratch_.zeroed(plan_.rows * sums_stride_);
    const Span depth{0, plan_.depth};
    const Span lines = plan_.along_k ? columns_ : depth, length = plan_.along_k ? depth : columns_;
    const Span head{length.start, shortcut ? length.size / line_step * line_step : 0};
    return sum(lines, head, true) && sum(lines, {head.end(), length.size - head.size}, false);
  }

  bool sum(Span all_lines, Span length, bool shortcut) {
    const bool fused = shortcut && plan_.is_fused;
    return for_each_piece(length, fused ? longest_fused : panel_length, [&](Span piece) {
      const Count lines_at_once =
          !plan_.along_k ? mixed_lines
          : !fused ? dot_lines
                   : round_up(most_scales * w_.block[0] / divide_up(piece.size, w_.block[1]), 8);
      return for_each_piece(all_lines, lines_at_once, [&](Span lines) {
        const Span k = plan_.along_k ? piece : lines, columns = plan_.along_k ? lines : piece;
        const FloatRows x{plan_.x + k.start, plan_.x_stride,
                          plan_.rows,        sums_ + (columns.start - columns_.start),
                          sums_stride_,      plan_.magnified ? plan_.magnified + k.start : nullptr};
        if (fused) {
          const Count ahead = plan_.along_k ? 1024 : 2 * w_.strides[0];
          return plan_.kernels.multiply_lines(line_run(lines, piece, ahead), x, plan_.along_k);
        }
        float* const panel = panel_.reserve(lines_at_once * panel_stride);
        if (!shortcut)
          for (Count line = 0; line < lines.size; ++line)
            findings_ |=
                reader_.read_values(lines.start + line, piece, panel + line * panel_stride);
        else if (!plan_.kernels.widen_lines(line_run(lines, piece, dot_lines * w_.strides[0]),
                                            panel))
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

  LineRun line_run(Span lines, Span piece, Count prefetch) {
    const Count block = w_.block[1], height = w_.block[0];
    const Count phase = piece.start % block, blocks = divide_up(phase + piece.size, block);
    const Count first = lines.start / height, rows = (lines.end() - 1) / height - first + 1;
    float* const scales = scales_.reserve(rows * blocks);
    reader_.read_stored_scales({first, rows}, {piece.start / block, blocks}, scales);
    const float** const each = line_scales_.reserve_uncleared(lines.size);
    for (Count line = 0, row = 0, within = lines.start % height; line < lines.size; ++line) {
      if (within++ == height) ++row, within = 1;
      each[line] = scales + row * blocks;
    }
    const char* const start =
        w_.data + lines.start * w_.strides[0] + piece.start * size_of(w_.type);
    return {w_.type, w_.format,     start, w_.strides[0], lines.size, piece.size,
            each,    rows * blocks, block, phase,         prefetch};
  }

  bool is_finite() const {
    for (Count row = 0; row < plan_.rows; ++row)
      if (!are_finite(sums_ + row * sums_stride_, columns_.size)) return false;
    return true;
  }

  const Plan& plan_;
  const Matrix& w_ = plan_.w;
  const Span columns_;
  const Count sums_stride_ = round_up(columns_.size + 48, 32) + 16;
  LineReader reader_{w_, plan_.kernels};
  unsigned findings_ = 0;
  Scratch<float> sums_scratch_, panel_, scales_;
  Scratch<const float*> line_scales_;
  float* sums_ = nullptr;
};

// The order of each sum does not depend on how the columns are shared out, as long as that is in
// whole steps. Which path a task takes can, so with lines along K the threads do not set its size.
Parts share_columns(const Plan& plan, int threads) {
  const Count size = plan.columns * plan.depth;
  if (plan.along_k) {
    // One row is fastest in long runs of lines, and more rows keep a part of each in the cache.
    const Count least = std::max(least_task / 4, plan.is_fused ? 0 : 256 * plan.depth);
    const Count shares = std::clamp<Count>(size / least, 1, size < 4 * most_task ? 4 : 32);
    const Count count = std::max(
        {shares, divide_up(plan.columns, most_columns), plan.is_fused ? size / most_task : 0});
    return {{0, plan.columns}, 8, std::min(count, divide_up(plan.columns, 8))};
  }
  const Count count =
      std::max(std::min<Count>(threads, size / least_task),
               divide_up(plan.columns, plan.is_fused ? most_columns : panel_length));
  return {
      {0, plan.columns}, 2 * line_step, std::min(count, divide_up(plan.columns, 2 * line_step))};
}

}  // namespace

unsigned multiply_few_rows(const Product& product, const Kernels& kernels, int threads) {
  return for_each_matrix(product, threads, [&](Count number, int useful) {
    const Plan plan(product, number, kernels);
    if (plan.findings) return plan.findings;
    const Parts parts = share_columns(plan, useful);
    std::atomic<unsigned> findings{0};
    run_tasks(parts.count, useful, [&](Count task) {
      const DefaultFloatingPoint environment;
      findings |= Task(plan, parts[task]).run();
    });
    return findings.load();
  });
}

}  // namespace fp8kit::core
