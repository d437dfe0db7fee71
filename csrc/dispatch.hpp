// Which instruction sets this build has and this CPU runs.
#pragma once

#include <vector>

#include "kernels/table.hpp"

namespace fp8kit::core {

// The fastest comes first.
const std::vector<const Kernels*>& available_kernels();

// Whether large products in strips are quicker than BLAS's, which may use wider vectors.
bool strips_beat_blas(const Kernels& kernels);

}  // namespace fp8kit::core
