// A large product, whose factors are widened straight into the layout that the kernel reads.
//
// A slab of the first factor is widened once, for all threads. Each task then widens a few columns
// of the second, which stay in its second-level cache while the slab's strips pass by. K is cut at
// the same places for any number of threads, so the sums do not depend on that.
//
// `Strips` is `FloatStrips` or `PairStrips`. Its `Widener` serves one factor of one matrix of the
// batch: it writes a strip for every `lines` lines, `stride` apart, for at most `length` steps of
// K, and returns `Found` bits.
#include <atomic>

#include "../environment.hpp"
#include "../grid.hpp"
#include "../pool.hpp"
#include "floats.hpp"
#include "pairs.hpp"

namespace fp8kit::core {
namespace {

constexpr Count slab_words = 5 << 19;  // 10 MB
constexpr Count slab_rows = 2048;
constexpr Count least_rows = 128;  // of a task, to repay widening its columns

template <class Strips>
class MatrixProduct {
 public:
  MatrixProduct(const Product& product, Count matrix, Strips& strips, int threads)
      : product_(product), matrix_(matrix), strips_(strips), threads_(threads) {}

  unsigned run() {
    const Parts bands{{0, product_.rows}, Strips::lines, divide_up(product_.rows, slab_rows)};
    for (Count band = 0; band < bands.count; ++band) {
      rows_ = bands[band];
      height_ = divide_up(rows_.size, Strips::lines);
      const Count pieces = slab_words / Strips::stride / height_;
      for_each_piece({0, product_.depth}, pieces * Strips::length, [&](Span depth) {
        depth_ = depth;
        widen_slab();
        multiply_slab();
        return true;
      });
    }
    return findings_;
  }

 private:
  using Widener = typename Strips::Widener;

  float* strip_at(Count row, Count k) const {
    const Count piece = (k - depth_.start) / Strips::length;
    return slab_ + (piece * height_ + (row - rows_.start) / Strips::lines) * Strips::stride;
  }

  void widen_slab() {
    const Count pieces = divide_up(depth_.size, Strips::length);
    slab_ = slab_memory_.reserve_uncleared(pieces * height_ * Strips::stride);
    const Parts parts{rows_, least_rows, divide_up(rows_.size, least_rows)};
    run_tasks(parts.count * pieces, threads_, [&](Count task) {
      const DefaultFloatingPoint environment;
      const Span rows = parts[task / pieces];
      const Count k = depth_.start + task % pieces * Strips::length;
      findings_ |= Widener(strips_, 0, matrix_)
                       .widen(rows, {k, std::min(Strips::length, depth_.end() - k)},
                              strip_at(rows.start, k));
    });
  }

  void multiply_slab() {
    const Count blocks = divide_up(product_.columns, Strips::most_columns);
    const Count down = std::clamp<Count>(threads_ / blocks, 1, divide_up(rows_.size, least_rows));
    const Count even = round_up(blocks, divide_up(threads_, down));
    const Parts rows{rows_, Strips::lines, down};
    const Parts columns{{0, product_.columns},
                        Strips::column_unit,
                        std::min(even, divide_up(product_.columns, Strips::column_unit))};
    run_tasks(rows.count * columns.count, threads_, [&](Count task) {
      multiply_block(rows[task / columns.count], columns[task % columns.count]);
    });
  }

  void multiply_block(Span all_rows, Span columns) {
    const DefaultFloatingPoint environment;
    Widener widener(strips_, 1, matrix_);
    Scratch<float> memory;
    float* const right =
        memory.reserve_uncleared(divide_up(columns.size, Strips::lines) * Strips::stride);
    float* const result = product_.result_of(matrix_);
    for_each_piece(depth_, Strips::length, [&](Span k) {
      findings_ |= widener.widen(columns, k, right);
      if (!strips_.can_serve()) return false;
      return for_each_piece(all_rows, Strips::lines, [&](Span rows) {
        strips_.multiply(
            {strip_at(rows.start, k.start), right, rows.size, columns.size, k.size,
             result + rows.start * product_.columns + columns.start, product_.columns, k.start > 0},
            k.start);
        return true;
      });
    });
  }

  const Product& product_;
  const Count matrix_;
  Strips& strips_;
  const int threads_;
  std::atomic<unsigned> findings_{0};
  // The slab: its rows, its part of K, and how many strips it has for each piece of that.
  Span rows_{}, depth_{};
  Count height_ = 0;
  Scratch<float> slab_memory_;
  float* slab_ = nullptr;
};

template <class Strips>
unsigned multiply_batch(const Product& product, const Kernels& kernels, int threads) {
  Strips strips(product, kernels);
  if (!strips.can_serve()) return found_declined;
  const unsigned findings = for_each_matrix(product, threads, [&](Count number, int useful) {
    return MatrixProduct(product, number, strips, useful).run();
  });
  return strips.can_serve() ? findings : unsigned(found_declined);
}

}  // namespace

unsigned multiply_in_strips(const Product& product, const Kernels& kernels, int threads) {
  if (product.settings.method == Method::pairs)
    return multiply_batch<PairStrips>(product, kernels, threads);
  return kernels.lanes == 8 ? multiply_batch<FloatStrips<8>>(product, kernels, threads)
                            : multiply_batch<FloatStrips<16>>(product, kernels, threads);
}

}  // namespace fp8kit::core
