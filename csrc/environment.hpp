#pragma once

#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fp8kit::core {

// Rounds to nearest and keeps subnormals while it lives, whatever the thread was set to.
class DefaultFloatingPoint {
#ifdef __x86_64__
  // One register rules all arithmetic on floats and doubles. MinGW's `fesetenv` does not reset it.
 public:
  DefaultFloatingPoint() { _mm_setcsr(default_); }
  ~DefaultFloatingPoint() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned default_ = 0x1f80;  // which also masks every exception
  const unsigned saved_ = _mm_getcsr();
#else
 public:
  DefaultFloatingPoint() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace fp8kit::core
