// A matrix product that the core is asked for. `_backends/native/settings.py` packs its settings.
#pragma once

#include "../kernels/table.hpp"

namespace fp8kit::core {

// See `_spec/accumulator.py`.
struct TensorCore {
  std::int32_t group;
  std::int32_t kept_bits;
};

struct ProductSettings {
  Format formats[2];
  ScaleType scale_types[2];
  TensorCore core;  // a group of 0 asks for float32 sums
  Count period;     // products between promotions: a multiple of the group
  bool along_k;     // for float32 sums: whether the codes are contiguous along K
  bool packed;      // whether such codes, of the second factor, lie two to a byte
};

// Its axes are the batch's, then the result's rows or columns, then K. Strides are in bytes.
struct Factor {
  const char* data;
  const char* scales;
  Count strides[max_rank];
  Count scale_strides[max_rank];
  Count block[max_rank];
};

struct Product {
  ProductSettings settings;
  int batch_rank;
  Count batch[max_rank];
  Count rows, columns, depth;  // none is 0
  Factor factors[2];
  float* result;  // C-ordered; it holds the sums' starting values
};

// Codes times codes, with the bits of a tensor core.
void emulate(const Product& product, const Kernels& kernels, int threads);

// A few float32 rows, contiguous along K, times one matrix of codes. That matrix and its scales
// are contiguous along K or else along the columns. Returns `Found` bits.
unsigned multiply_few_rows(const Product& product, const Kernels& kernels, int threads);

// The same for packed codes, and quicker. If it returns false, it has changed nothing.
bool multiply_nibble_rows(const Product& product, const Kernels& kernels, int threads);

inline unsigned multiply(const Product& product, const Kernels& kernels, int threads) {
  if (product.settings.packed && multiply_nibble_rows(product, kernels, threads)) return 0;
  if (!product.settings.core.group) return multiply_few_rows(product, kernels, threads);
  emulate(product, kernels, threads);
  return 0;
}

}  // namespace fp8kit::core
