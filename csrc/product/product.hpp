// A matrix product that the core is asked for. `_backends/native/methods.py` chooses its method,
// and `settings.py` packs its settings.
#pragma once

#include "../grid.hpp"
#include "../kernels/table.hpp"

namespace fp8kit::core {

enum class Method : std::int32_t { tensor_core, accumulator, integers, pairs, few_rows, strips };

struct ProductSettings {
  Method method;
  Type types[2];
  Format formats[2];  // where the types are codes
  ScaleType scale_types[2];
  bool packed[2];  // whether the codes lie two to a byte, along K

  // The rest is for emulation: see `_spec/accumulator.py`.
  std::int32_t kept_bits;  // of a tensor core
  Cast sum;                // of an accumulator
  Count group;             // products that are added at a time
  Count period;            // products between promotions: a multiple of the group, or all of K
};

// Its axes are the batch's, then the result's rows or columns, then K. Strides are in bytes.
struct Factor {
  const char* data;
  const char* scales;
  Count strides[max_rank];
  Count scale_strides[max_rank];
  Count block[max_rank];
};

// One matrix of a factor. A line runs along K, and pairs of numbers are for across lines and along.
struct Matrix {
  Type type;
  const Format& format;
  const ScaleType& scale_type;
  bool packed;
  const char *data, *scales;
  Count shape[2], strides[2], scale_strides[2], block[2];

  // The same elements, with lines that run across K. They must not be packed.
  Matrix transposed() const {
    Matrix other = *this;
    for (Count* pair : {other.shape, other.strides, other.scale_strides, other.block})
      std::swap(pair[0], pair[1]);
    return other;
  }
};

struct Product {
  ProductSettings settings;
  int batch_rank;
  Count batch[max_rank];
  Count rows, columns, depth;  // none is 0
  Factor factors[2];
  float* result;  // C-ordered

  Count matrices() const {
    Count count = 1;
    for (int axis = 0; axis < batch_rank; ++axis) count *= batch[axis];
    return count;
  }

  Matrix matrix(int side, Count number) const;
  float* result_of(Count number) const { return result + number * rows * columns; }
};

// For `tensor_core` and `accumulator`. The factors are unpacked codes or float32, in any layout.
// The sums start from the result's values.
unsigned emulate(const Product& product, const Kernels& kernels, int threads);

// The other methods overwrite the result. If they return any `Found` bit, it is worthless, and the
// next method must be tried. Their factors are codes or floats of up to 32 bits, in any layout.

// The second factor is packed, and the blocks of both are whole groups.
unsigned multiply_integers(const Product& product, const Kernels& kernels, int threads);

// The second factor is codes or 16-bit floats, packed or else contiguous along one axis.
unsigned multiply_few_rows(const Product& product, const Kernels& kernels, int threads);

// For `pairs` and `strips`. Only the second factor of `strips` may be packed: in contiguous
// lines, whose length and blocks are multiples of 8.
unsigned multiply_in_strips(const Product& product, const Kernels& kernels, int threads);

inline unsigned multiply(const Product& product, const Kernels& kernels, int threads) {
  switch (product.settings.method) {
    case Method::integers: return multiply_integers(product, kernels, threads);
    case Method::few_rows: return multiply_few_rows(product, kernels, threads);
    case Method::pairs:
    case Method::strips: return multiply_in_strips(product, kernels, threads);
    case Method::tensor_core:
    case Method::accumulator: return emulate(product, kernels, threads);
  }
  return 0;
}

}  // namespace fp8kit::core
