// A matrix product that the core is asked for. `_backends/native/settings.py` packs its settings.
#pragma once

#include "../grid.hpp"
#include "../kernels/table.hpp"

namespace fp8kit::core {

// See `_spec/accumulator.py`.
struct TensorCore {
  std::int32_t group;
  std::int32_t kept_bits;
};

struct ProductSettings {
  Type types[2];
  Format formats[2];  // where the types are codes
  ScaleType scale_types[2];
  TensorCore core;  // a group of 0 asks for float32 sums
  Count period;     // products between promotions: a multiple of the group
  bool in_strips;   // for float32 sums: whether to take the way for large products, which
                    // overwrites the result where the others add to it
  bool along_k;     // for the other way: whether the codes are contiguous along K
  bool packed;      // whether the second factor's codes lie two to a byte, along K
};

// Its axes are the batch's, then the result's rows or columns, then K. Strides are in bytes.
struct Factor {
  const char* data;
  const char* scales;
  Count strides[max_rank];
  Count scale_strides[max_rank];
  Count block[max_rank];
};

// Where one matrix of a factor starts.
struct Origin {
  const char *data, *scales;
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

  Origin origin(int side, Count matrix) const {
    const Factor& factor = factors[side];
    Origin found{factor.data, factor.scales};
    for (int axis = batch_rank - 1; axis >= 0; matrix /= batch[axis--]) {
      const Count index = matrix % batch[axis];
      found.data += index * factor.strides[axis];
      found.scales += index / factor.block[axis] * factor.scale_strides[axis];
    }
    return found;
  }
};

// Codes times codes, with the bits of a tensor core.
void emulate(const Product& product, const Kernels& kernels, int threads);

// A few float32 rows, contiguous along K, times one matrix of codes. That matrix and its scales
// are contiguous along K or else along the columns. Returns `Found` bits.
unsigned multiply_few_rows(const Product& product, const Kernels& kernels, int threads);

// The same for packed codes, and quicker. If it returns false, it has changed nothing.
bool multiply_nibble_rows(const Product& product, const Kernels& kernels, int threads);

// Codes or floats of up to 32 bits, in any layout. The kernels must have strips or pairs. Pairs may
// give `found_declined`, and the result is then worthless.
unsigned multiply_in_strips(const Product& product, const Kernels& kernels, int threads);

inline unsigned multiply(const Product& product, const Kernels& kernels, int threads) {
  if (product.settings.in_strips) return multiply_in_strips(product, kernels, threads);
  if (product.settings.packed && multiply_nibble_rows(product, kernels, threads)) return 0;
  if (!product.settings.core.group) return multiply_few_rows(product, kernels, threads);
  emulate(product, kernels, threads);
  return 0;
}

}  // namespace fp8kit::core
