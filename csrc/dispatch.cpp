#include "dispatch.hpp"

namespace fp8kit::core {

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> available = [] {
    std::vector<const Kernels*> found;
#if defined(FP8KIT_X86_64)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi"))
      found.push_back(&avx512::kernels);
    // Every CPU with AVX2 has F16C, which Clang before 19 cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      found.push_back(&avx2::kernels);
#elif defined(FP8KIT_ARM64)
    found.push_back(&neon::kernels);
#endif
    found.push_back(&portable::kernels);
    return found;
  }();
  return available;
}

bool strips_beat_blas(const Kernels& kernels) {
#if defined(FP8KIT_X86_64)
  if (__builtin_cpu_supports("avx512f")) return false;
#endif
  return kernels.multiply_strips != nullptr;
}

}  // namespace fp8kit::core
