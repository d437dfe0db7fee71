// Strips of float32 values, which any factor in any layout can be widened to.
#pragma once

#include "strip_scales.hpp"

namespace fp8kit::core {

// A strip has a line for each lane of the kernels' vectors.
template <Count lanes>
class FloatStrips {
 public:
  static constexpr Count lines = lanes, length = strip_length, stride = strip_stride_for(lines);
  static constexpr Count column_unit = tile_strips * lines, most_columns = 8 * column_unit;

  FloatStrips(const Product& product, const Kernels& kernels)
      : product_(product),
        kernels_(kernels),
        can_serve_(!product.settings.packed[1] || fill(table_, product.settings.formats[1])) {}

  bool can_serve() const { return can_serve_; }
  void multiply(const StripRun& run, Count) const { kernels_.multiply_strips(run); }

  class Widener {
   public:
    Widener(const FloatStrips& shared, int side, Count number)
        : kernels_(shared.kernels_),
          matrix_(shared.product_.matrix(side, number)),
          table_(matrix_.packed ? &shared.table_ : nullptr),
          scales_(matrix_, kernels_) {}

    unsigned widen(Span all_lines, Span k, float* strips) {
      const Type type = matrix_.type;
      const Count pitch = stride * size_of(type);
      unsigned findings = 0;
      for_each_piece(all_lines, gathered_lines, [&](Span some) {
        char* from = type == Type::float32 ? reinterpret_cast<char*>(strips)
                                           : gathered_.reserve(gathered_lines / lines * pitch);
        if (matrix_.packed)
          gather<std::uint32_t>(some, {k.start / 8, k.size / 8}, 4, from, pitch);
        else
          with_word(size_of(type), [&](auto word) {
            gather<decltype(word)>(some, k, matrix_.strides[1], from, pitch);
          });
        return for_each_piece(some, lines, [&](Span strip) {
          if (type == Type::code) {
            findings |= dequantize(from, strip, k, strips);
          } else if (type != Type::float32) {
            kernels_.spread(from, {type, false, {}, 1}, 0, 1, k.size * lines, strips);
          }
          from += pitch;
          strips += stride;
          return true;
        });
      });
      return findings;
    }

   private:
    // Lines that are gathered together, so that whole cache lines are read in either layout.
    static constexpr Count gathered_lines = 64;

    // Puts the stored elements in the order of strips, which lie `pitch` bytes apart.
    template <class Word>
    void gather(Span some, Span k, Count along, char* to, Count pitch) const {
      constexpr Count size = sizeof(Word), step = lines * size;
      const Count across = matrix_.strides[0];
      const char* const from = matrix_.data + some.start * across + k.start * along;
      const Count whole = along == size || across == size ? some.size / lines : 0;
      if (along == size) {
        for (Count strip = 0; strip < whole; ++strip)
          kernels_.interleave_lines(from + strip * lines * across, size, across, k.size,
                                    to + strip * pitch);
      } else {
        for (Count at = 0; whole && at < k.size; ++at) {
          __builtin_prefetch(reinterpret_cast<void*>(std::uintptr_t(from) + (at + 16) * along));
          copy_words<char[step]>(from + at * along, step, whole, to + at * step, pitch);
        }
      }
      // The last line also fills the rest of its strip.
      for (Count line = whole * lines; line < round_up(some.size, lines); ++line)
        copy_words<Word>(from + std::min(line, some.size - 1) * across, along, k.size,
                         to + line / lines * pitch + line % lines * size, step);
    }

    unsigned dequantize(const char* codes, Span some, Span k, float* strip) {
      const float* const scales = scales_.of(some, k);
      const Count block = matrix_.block[1], phase = k.start % block;
      if (kernels_.widen_strip({matrix_.format, codes, scales, k.size, block, phase, table_},
                               strip))
        return 0;
      if (table_) return found_declined;
      float* const factors = factors_.reserve(stride);
      for (Count at = 0, step = 0, end = block - phase; at < k.size; ++step, end += block)
        for (; at < std::min(end, k.size); ++at)
          std::memcpy(factors + at * lines, scales + step * lines, lines * 4);
      char* const target = reinterpret_cast<char*>(strip);
      return kernels_.decode(matrix_.format,
                             {codes, factors, target, Type::float32, k.size * lines});
    }

    const Kernels& kernels_;
    const Matrix matrix_;
    const NibbleTable* const table_;
    StripScales<lines> scales_;
    Scratch<char> gathered_;
    Scratch<float> factors_;
  };

 private:
  const Product& product_;
  const Kernels& kernels_;
  NibbleTable table_;  // of the second factor, if it is packed
  const bool can_serve_;
};

}  // namespace fp8kit::core
