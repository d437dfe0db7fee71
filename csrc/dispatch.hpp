// Which instruction sets this build has and this CPU runs.
#pragma once

#include <vector>

#include "kernels/table.hpp"

namespace fp8kit::core {

// The fastest comes first.
const std::vector<const Kernels*>& available_kernels();

// Whether this CPU can run `multiply_in_strips` with these kernels.
bool has_strips(const Kernels& kernels);

// The type that their strips hold, or null if BLAS is quicker for large products.
const char* best_strips(const Kernels& kernels);

}  // namespace fp8kit::core
