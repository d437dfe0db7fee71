// Reading the matrices of a product, whatever their types and layouts.
#pragma once

#include <cmath>
#include <functional>

#include "../scratch.hpp"
#include "product.hpp"

namespace fp8kit::core {

template <class Word>
void copy_words(const char* from, Count stride, Count count, char* to, Count to_stride) {
  for (Count at = 0; at < count; ++at)
    std::memcpy(to + at * to_stride, from + at * stride, sizeof(Word));
}

inline bool are_finite(const float* values, Count count) {
  int nonfinite = 0;
  for (Count at = 0; at < count; ++at) nonfinite |= !std::isfinite(values[at]);
  return !nonfinite;
}

// Calls `multiply(number, threads)` for each matrix of the batch, and joins the `Found` bits.
unsigned for_each_matrix(const Product& product, int threads,
                         const std::function<unsigned(Count, int)>& multiply);

// Returns false unless every code is a small multiple of the least.
bool fill(NibbleTable& table, const Format& format);

// Widens stretches of lines to float32, in scratch. A packed stretch starts at an even element.
class LineReader {
 public:
  LineReader(const Matrix& matrix, const Kernels& kernels) : matrix_(matrix), kernels_(kernels) {}

  // Gives the scale of every `step`-th element. No block may end between two of those.
  void read_scales(Span lines, Span k, Count step, float* to, Count to_stride);

  // Gives these rows and columns of the array of scales, in C order.
  void read_stored_scales(Span rows, Span blocks, float* to);

  // These return `Found` bits. Elements are not scaled, and values are.
  unsigned read_elements(Count line, Span k, float* to) { return read(line, k, nullptr, to); }
  unsigned read_values(Count line, Span k, float* to);

 private:
  unsigned read(Count line, Span k, const float* factors, float* to);
  const char* contiguous(const char* from, Count stride, Count count, Count size);

  const Matrix matrix_;
  const Kernels& kernels_;
  Scratch<char> gathered_, unpacked_;
  Scratch<float> factors_;
};

}  // namespace fp8kit::core
