// Quantizes a matrix for the two products of a training step, reading it as seldom as can be.
#pragma once

#include "kernels/table.hpp"

namespace fp8kit::core {

// Both requests are to `quantize` the same matrix, with blocks of their own. One without a target
// is not wanted.
struct BothWays {
  Request rows, columns;
  // For delayed scaling, which has one block and one way: the float32 that the scale comes from
  // unless it is 0, and room for the matrix's own largest magnitude. Otherwise both are null.
  const char* peak;
  char* amax;
};

// Returns `Found` bits.
unsigned quantize_both(const BothWays& ways, const Kernels& kernels, int threads);

}  // namespace fp8kit::core
