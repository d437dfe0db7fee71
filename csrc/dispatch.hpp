// Which instruction sets this build has and this CPU runs.
#pragma once

#include <string>
#include <vector>

#include "product/product.hpp"

namespace fp8kit::core {

// The fastest comes first.
const std::vector<const Kernels*>& available_kernels();

// Whether these kernels have a method of products, and this CPU has any extension that it needs.
bool can_run(Method method, const Kernels& kernels);

// What `_backends/native/methods.py` needs to know: words with spaces between them.
std::string product_features(const Kernels& kernels);

}  // namespace fp8kit::core
