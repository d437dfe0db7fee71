// Turns part of a factor, in any layout, into strips of its float32 values.
#pragma once

#include "../scratch.hpp"
#include "product.hpp"

namespace fp8kit::core {

class Widener {
 public:
  // For one factor of one matrix of the batch.
  Widener(const Product& product, int side, Count matrix, const Kernels& kernels);

  // Writes a strip for every `strip_lines` lines, `strip_stride` apart. `k` is at most
  // `strip_length` long. Returns `Found` bits.
  unsigned widen(Span lines, Span k, float* strips);

 private:
  template <class Word>
  void gather(Span lines, Span k, char* to, Count pitch) const;
  const char* unpacked(const char* bytes, Count length);
  unsigned dequantize(const char* codes, Span lines, Span k, float* strip);
  const float* scales_of(Span lines, Span k);

  const Kernels& kernels_;
  const Type type_;
  const Format& format_;
  const ScaleType& scale_type_;
  const bool packed_;
  const Origin origin_;
  const Count *const strides_, *const scale_strides_, *const block_;  // across lines, and along K
  Scratch<char> gathered_, unpacked_, stored_;
  Scratch<float> scales_, factors_;
  struct {
    Count row = -1, k = -1;
  } shared_;  // what `scales_` holds, if all of its lines have one row of scales
};

}  // namespace fp8kit::core
