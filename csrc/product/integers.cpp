// An integer product of any number of rows.
//
// A slab of rows is put in fixed point once, for all threads. Each task then unpacks a panel of
// columns, one piece of K at a time, and has every band of the slab's rows pass by it.
#include "integers.hpp"

#include <atomic>
#include <cmath>
#include <vector>

#include "../environment.hpp"
#include "../pool.hpp"

namespace fp8kit::core {
namespace {

constexpr Count band_rows = tile_groups, piece_groups = integer_piece / group_length;
constexpr Count panel_words = piece_groups * IntegerKernels::group_words;  // for each column
constexpr Count most_columns = 192;  // that are unpacked at a time
constexpr Count slab_rows = 256, slab_elements = 1 << 21;

class PanelMaker {
 public:
  explicit PanelMaker(const IntegerProduct& product) : product_(product) {}

  // Returns false if a scale is too extreme. Spare columns hold any weights.
  bool unpack(Span columns, Span k, float* panel) {
    const IntegerKernels& integers = *product_.kernels.integers;
    const Count lanes = product_.kernels.lanes, width = integers.panel_columns, block = w_.block[1];
    const Span blocks{k.start / block, (k.end() - 1) / block - k.start / block + 1};
    float* const scales = scales_.reserve(width * (piece_groups + 1));
    reader_.read_stored_scales(columns, blocks, scales);
    PanelSource source{product_.table,
                       nullptr,
                       0,
                       divide_up(k.size, group_length),
                       scales,
                       blocks.size,
                       divide_up(block, group_length),
                       k.start % block / group_length,
                       w_.scale_type.powers_of_two};
    for (Count first = 0; first < width; first += lanes, source.scales += lanes * blocks.size) {
      find_bytes({columns.start + first, std::min(lanes, columns.size - first)}, k, source);
      if (!integers.unpack_panel(source, panel + first)) return false;
    }
    return true;
  }

 private:
  // The kernel reads whole vectors of contiguous lines in whole steps. Other lines are copied.
  void find_bytes(Span lines, Span k, PanelSource& source) {
    const Count across = w_.strides[0], along = w_.strides[1];
    const Count lanes = product_.kernels.lanes, size = k.size / 2, stride = integer_piece / 2 + 64;
    const auto start_of = [&](Count line) {
      return w_.data + (lines.start + line) * across + k.start / 2 * along;
    };
    if (lines.size == lanes && along == 1 && size % panel_read == 0) {
      source.bytes = start_of(0), source.stride = across;
      return;
    }
    char* const copy = bytes_.reserve(lanes * stride);
    source.bytes = copy, source.stride = stride;
    if (along == 1) {
      for (Count line = 0; line < lines.size; ++line)
        std::memcpy(copy + line * stride, start_of(line), size);
    } else if (lines.size > 0) {
      for (Count at = 0; at < size; ++at)
        copy_words<char>(start_of(0) + at * along, across, lines.size, copy + at, stride);
    }
  }

  const IntegerProduct& product_;
  const Matrix& w_ = product_.w;
  LineReader reader_{w_, product_.kernels};
  Scratch<char> bytes_;
  Scratch<float> scales_;
};

// One piece of K of a band of rows, in fixed point.
struct SplitPiece {
  char* tiles;
  int digits;
  std::vector<Leftover> leftovers;
};

class PanelProduct {
 public:
  explicit PanelProduct(const IntegerProduct& product) : product_(product) {}

  // With `mends`, panels whose sums are all finite already are left as they are.
  bool run(bool mends) {
    const Count depth = product_.depth();
    const Count height =
        std::clamp(slab_elements / depth / band_rows * band_rows, 4 * band_rows, slab_rows);
    const Parts slabs{{0, product_.rows()}, band_rows, divide_up(product_.rows(), height)};
    for (Count slab = 0; slab < slabs.count && !declined_; ++slab) {
      rows_ = slabs[slab];
      leftover_counts_.assign(rows_.size, 0);
      const Count length = slab_elements / round_up(rows_.size, band_rows);
      for_each_piece({0, depth}, round_up(length, integer_piece), [&](Span k) {
        k_ = k;
        split_slab();
        if (declined_ || !(mends || is_worthwhile())) return !(declined_ = true);
        const Parts parts{{0, product_.columns()}, width_, count_tasks()};
        run_tasks(parts.count, product_.threads,
                  [&](Count task) { multiply_columns(parts[task], mends); });
        return !declined_;
      });
    }
    return !declined_;
  }

 private:
  Count bands() const { return divide_up(rows_.size, band_rows); }

  // A task should have several sets of panels, since it prefetches each next one.
  Count count_tasks() const {
    const Count each =
        std::clamp<Count>(product_.columns() / product_.threads / (2 * most_columns), 1, 8);
    return std::min(each * product_.threads, divide_up(product_.columns(), width_));
  }

  Span band_at(Count band) const {
    return {rows_.start + band * band_rows, std::min(band_rows, rows_.size - band * band_rows)};
  }

  void split_slab() {
    const Count pieces = divide_up(k_.size, integer_piece);
    const Count size =
        std::min(piece_groups, divide_up(k_.size, group_length)) * tile_size(most_digits);
    pieces_.resize(pieces * bands());
    char* const memory = tiles_.reserve_uncleared(pieces_.size() * size);
    run_tasks(pieces_.size(), product_.threads, [&](Count at) {
      const DefaultFloatingPoint environment;
      const Count start = k_.start + at / bands() * integer_piece;
      pieces_[at].tiles = memory + at * size;
      if (!split(band_at(at % bands()), {start, std::min(integer_piece, k_.end() - start)},
                 pieces_[at]))
        declined_ = true;
    });
    for (Count at = 0; at < Count(pieces_.size()); ++at)
      for (const Leftover& each : pieces_[at].leftovers)
        if (++leftover_counts_[at % bands() * band_rows + each.at / piece_stride] >
            product_.depth() / 2)
          declined_ = true;
  }

  // Whether integers beat floats on this slab. A leftover costs about what a group's digit does.
  bool is_worthwhile() const {
    double digits = 0;
    for (Count at = 0; at < Count(pieces_.size()); ++at) {
      const Count length = std::min(integer_piece, k_.size - at / bands() * integer_piece);
      digits += pieces_[at].digits * band_at(at % bands()).size * divide_up(length, group_length) +
                pieces_[at].leftovers.size();
    }
    // Floats need a slower widening of the weights, which takes about as long as 16 rows do.
    const double rows = rows_.size + (rows_.size > 2 * band_rows ? 0 : 16);
    return digits <= integers_.digits_per_float * rows * divide_up(k_.size, group_length);
  }

  bool split(Span rows, Span k, SplitPiece& piece) const {
    // Lanes without a row read the zeros after the last one.
    Scratch<float> value_memory, scale_memory;
    float* const values = value_memory.reserve_uncleared((rows.size + 1) * piece_stride);
    std::fill_n(values + rows.size * piece_stride, integer_piece, 0.0f);
    LineReader reader(product_.x, product_.kernels);
    for (Count row = 0; row < rows.size; ++row) {
      if (reader.read_elements(rows.start + row, k, values + row * piece_stride)) return false;
      std::fill_n(values + row * piece_stride + k.size, group_length, 0.0f);
    }
    float* scales = nullptr;
    if (product_.x.type == Type::code) {
      scales = scale_memory.reserve((rows.size + 1) * piece_stride / group_length);
      reader.read_scales(rows, k, group_length, scales, piece_stride / group_length);
    }
    Count starts[band_rows];
    for (Count row = 0; row < band_rows; ++row)
      starts[row] = std::min(row, rows.size) * piece_stride;

    // Where one element in 16 is left over, another digit costs less than they do.
    for (piece.digits = product_.usual_digits();; ++piece.digits) {
      piece.leftovers.clear();
      char* tile = piece.tiles;
      for (Count first = 0; first < k.size;
           first += group_length, tile += tile_size(piece.digits)) {
        Leftover found[band_rows * group_length + 1];
        const Count count = integers_.split({values, scales, first, starts, rows.size, piece.digits,
                                             product_.tolerance(), false,
                                             reinterpret_cast<DigitTile*>(tile), found});
        if (count < 0) return false;
        piece.leftovers.insert(piece.leftovers.end(), found, found + count);
      }
      if (piece.digits == most_digits || Count(piece.leftovers.size()) <= rows.size * k.size / 16)
        return true;
    }
  }

  void multiply_columns(Span all_columns, bool mends) {
    const DefaultFloatingPoint environment;
    // Many rows do not stay in the second-level cache, so each band then serves several panels.
    const Count together = rows_.size > 2 * band_rows ? most_columns : width_;
    PanelMaker maker(product_);
    Scratch<float> sums, panels;
    for_each_piece(all_columns, together, [&](Span columns) {
      Watch::poll();
      if (mends && is_finite(columns)) return true;
      float* const totals = sums.zeroed(rows_.size * together);
      if (!add_products(columns, maker, panels.reserve_uncleared(together * panel_words), totals))
        declined_ = true;
      for (Count first = 0; first < columns.size; first += width_) {
        for (Count row = 0; row < rows_.size; ++row) {
          const float* const from = totals + first * rows_.size + row * width_;
          float* const to = result_at(row, columns) + first;
          for (Count at = 0; at < std::min(width_, columns.size - first); ++at)
            to[at] = k_.start ? to[at] + from[at] : from[at];
        }
      }
      return !declined_;
    });
  }

  // The sums of each panel lie together.
  bool add_products(Span columns, PanelMaker& maker, float* panels, float* sums) const {
    const Matrix& w = product_.w;
    const SplitPiece* piece = pieces_.data();
    return for_each_piece(k_, integer_piece, [&](Span k) {
      for (Count first = 0; first < columns.size; first += width_)
        if (!maker.unpack({columns.start + first, std::min(width_, columns.size - first)}, k,
                          panels + first * panel_words))
          return false;
      for (Count band = 0; band < bands(); ++band, ++piece) {
        for (Count first = 0; first < columns.size; first += width_) {
          // The next columns' lines usually follow these, so they are prefetched in memory's order.
          const auto later = [&](const char* start, Count stride, Count done) {
            return reinterpret_cast<const char*>(std::uintptr_t(start) +
                                                 (columns.end() + first) * stride + done * width_);
          };
          integers_.multiply_panel(
              {piece->tiles, piece->digits, band_at(band).size, divide_up(k.size, group_length),
               panels + first * panel_words, piece->leftovers.data(),
               Count(piece->leftovers.size()),
               sums + first * rows_.size + band * band_rows * width_,
               band || w.strides[1] != 1 ? nullptr : later(w.data, w.strides[0], k.start / 2),
               later(w.scales, w.scale_strides[0], k.start / w.block[1])});
        }
      }
      return true;
    });
  }

  float* result_at(Count row, Span columns) const {
    return product_.result + (rows_.start + row) * product_.columns() + columns.start;
  }

  bool is_finite(Span columns) const {
    for (Count row = 0; row < rows_.size; ++row)
      if (!are_finite(result_at(row, columns), columns.size)) return false;
    return true;
  }

  const IntegerProduct& product_;
  const IntegerKernels& integers_ = *product_.kernels.integers;
  const Count width_ = integers_.panel_columns;
  std::atomic<bool> declined_{false};
  // The slab: its rows, its part of K, and for each piece of that, each band's tiles.
  Span rows_{}, k_{};
  std::vector<SplitPiece> pieces_;
  Scratch<char> tiles_;
  std::vector<Count> leftover_counts_;  // for each row, over all of K so far
};

}  // namespace

unsigned multiply_integers(const Product& product, const Kernels& kernels, int threads) {
  NibbleTable table;
  if (!fill(table, product.settings.formats[1])) return found_declined;
  return for_each_matrix(product, threads, [&](Count number, int useful) -> unsigned {
    const IntegerProduct one{product.matrix(0, number),
                             product.matrix(1, number),
                             table,
                             product.result_of(number),
                             kernels,
                             useful};
    const bool by_rows = suits_packed_rows(one);
    if (by_rows) multiply_packed_rows(one);
    if (by_rows && are_finite(one.result, product.rows * product.columns)) return 0;
    return PanelProduct(one).run(by_rows) ? 0 : unsigned(found_declined);
  });
}

}  // namespace fp8kit::core
