// Strips of float32 values, which any factor in any layout can be widened to.
#pragma once

#include "strip_scales.hpp"

namespace fp8kit::core {

class FloatStrips {
 public:
  static constexpr Count lines = strip_lines, length = strip_length, stride = strip_stride;
  static constexpr Count column_unit = tile_strips * lines, most_columns = 8 * column_unit;

  FloatStrips(const Product& product, const Kernels& kernels)
      : product_(product), kernels_(kernels) {}

  bool can_serve() const { return true; }
  void multiply(const StripRun& run, Count) const { kernels_.multiply_strips(run); }

  class Widener {
   public:
    Widener(const FloatStrips& shared, int side, Count matrix);
    unsigned widen(Span lines, Span k, float* strips);

   private:
    template <class Word>
    void gather(Span lines, Span k, char* to, Count pitch) const;
    const char* unpacked(const char* bytes, Count count);
    unsigned dequantize(const char* codes, Span lines, Span k, float* strip);

    const Kernels& kernels_;
    const Type type_;
    const Format& format_;
    const bool packed_;
    const char* const data_;
    const Count *const strides_, block_;  // across lines and along K; along K
    StripScales<strip_lines> scales_;
    Scratch<char> gathered_, unpacked_;
    Scratch<float> factors_;
  };

 private:
  const Product& product_;
  const Kernels& kernels_;
};

}  // namespace fp8kit::core
