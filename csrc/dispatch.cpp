#include "dispatch.hpp"

#if defined(FP8KIT_ARM64) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fp8kit::core {

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> available = [] {
    std::vector<const Kernels*> found;
#if defined(FP8KIT_X86_64)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi") &&
        __builtin_cpu_supports("avx512vnni"))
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

bool can_run(Method method, const Kernels& kernels) {
  if (method == Method::strips) return kernels.multiply_strips;
#if defined(FP8KIT_X86_64)
  if (method == Method::pairs)
    return kernels.multiply_pairs && __builtin_cpu_supports("avx512bf16");
#elif defined(FP8KIT_ARM64) && defined(__linux__)  // all of Apple's CPUs have the dot product
  if (method == Method::integers) return kernels.integers && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return method == Method::integers ? kernels.integers != nullptr : method != Method::pairs;
}

std::string product_features(const Kernels& kernels) {
  std::string found = std::string(kernels.name) + " ";
  if (can_run(Method::integers, kernels)) found += "integers ";
  if (can_run(Method::pairs, kernels)) found += "pairs ";
  if (can_run(Method::strips, kernels)) found += "strips ";
#if defined(FP8KIT_X86_64)
  if (__builtin_cpu_is("amd")) found += "amd ";
  if (__builtin_cpu_supports("avx512f")) found += "avx512f ";
#endif
  return found;
}

}  // namespace fp8kit::core
