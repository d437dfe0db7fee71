#include "system.hpp"

#include <cmath>
#include <cstdint>

#ifdef _WIN32

#include <cstring>

namespace fp8kit::core {

void after_fork(void (*)()) {}

void* find_function(const char*) { return nullptr; }

void prefer_huge_pages(void*, std::size_t) {}

// The product is exact in a double. The sum is rounded to odd, so rounding it again does no harm.
float fused_multiply_add(float a, float b, float c) {
  const double product = double(a) * b;
  double sum = product + c;
  const double from_c = sum - product, lost = (product - (sum - from_c)) + (c - from_c);
  if (std::isfinite(sum) && lost != 0) {
    std::uint64_t bits;
    std::memcpy(&bits, &sum, sizeof bits);
    bits = (bits - ((lost < 0) != (sum < 0))) | 1;
    std::memcpy(&sum, &bits, sizeof bits);
  }
  return float(sum);
}

}  // namespace fp8kit::core

#else

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

namespace fp8kit::core {

void after_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

void* find_function(const char* name) { return dlsym(RTLD_DEFAULT, name); }

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t size) {
#ifdef MADV_HUGEPAGE
  const std::size_t skipped = -std::uintptr_t(memory) % sysconf(_SC_PAGESIZE);
  if (size > skipped) madvise(static_cast<char*>(memory) + skipped, size - skipped, MADV_HUGEPAGE);
#endif
}

float fused_multiply_add(float a, float b, float c) { return std::fma(a, b, c); }

}  // namespace fp8kit::core

#endif
