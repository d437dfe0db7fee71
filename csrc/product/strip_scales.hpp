// Reads a factor's scales in the order of a strip.
#pragma once

#include "matrix.hpp"

namespace fp8kit::core {

template <Count strip_width>
class StripScales {
 public:
  // The matrix must outlive this.
  StripScales(const Matrix& matrix, const Kernels& kernels)
      : kernels_(kernels),
        type_(matrix.scale_type),
        origin_(matrix.scales),
        strides_(matrix.scale_strides),
        block_(matrix.block) {}

  // For each block that K touches, the scales of a strip's lines. The last line fills the rest.
  const float* of(Span lines, Span k) {
    const Count first = k.start / block_[1], blocks = (k.end() - 1) / block_[1] - first + 1;
    float* const scales = scales_.reserve(blocks * strip_width);
    const Count first_row = lines.start / block_[0];
    const bool is_shared = (lines.end() - 1) / block_[0] == first_row;
    if (is_shared && shared_.row == first_row && shared_.k == k.start) return scales;
    shared_ = {is_shared ? first_row : -1, k.start};

    const Count size = type_.size(), distinct = is_shared ? 1 : strip_width;
    char* const stored = stored_.reserve(blocks * distinct * size);
    with_word(size, [&](auto word) {
      for (Count line = 0; line < distinct; ++line) {
        const Count row = std::min(lines.start + line, lines.end() - 1) / block_[0];
        copy_words<decltype(word)>(origin_ + row * strides_[0] + first * strides_[1], strides_[1],
                                   blocks, stored + line * size, distinct * size);
      }
    });
    kernels_.spread(stored, type_, 0, strip_width / distinct, blocks * strip_width, scales);
    return scales;
  }

 private:
  const Kernels& kernels_;
  const ScaleType& type_;
  const char* const origin_;
  const Count *const strides_, *const block_;  // across lines, and along K
  Scratch<char> stored_;
  Scratch<float> scales_;
  struct {
    Count row = -1, k = -1;
  } shared_;  // what `scales_` holds, if all of its lines have one row of scales
};

}  // namespace fp8kit::core
