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

bool has_strips(const Kernels& kernels) {
#if defined(FP8KIT_X86_64)
  if (kernels.multiply_pairs) return __builtin_cpu_supports("avx512bf16");
#endif
  return kernels.multiply_strips != nullptr;
}

const char* best_strips(const Kernels& kernels) {
  if (!has_strips(kernels)) return nullptr;
#if defined(FP8KIT_X86_64)
  // The gain from pairs has been measured on AMD's cores alone. Intel's have more float32 units.
  if (kernels.multiply_pairs) return __builtin_cpu_is("amd") ? "bfloat16" : nullptr;
  // Skylake-X lacks what our AVX-512 kernels need, and BLAS has wider vectors there than we would.
  if (__builtin_cpu_supports("avx512f") && !__builtin_cpu_is("amd")) return nullptr;
#endif
  return "float32";
}

}  // namespace fp8kit::core
