// Carries out a request: chooses tiles and shares them between threads.
#pragma once

#include "kernels/table.hpp"

namespace fp8kit::core {

// Returns `Found` bits. The request must have elements, and buffers of the right sizes.
unsigned run(const Request& request, const Kernels& kernels, int threads);

}  // namespace fp8kit::core
