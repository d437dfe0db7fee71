// The thread's floating-point modes and flags.
#pragma once

#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fp8kit::core {

// As `std::feraiseexcept`. MinGW's sets the flags of the x87 unit, which NumPy does not read there.
inline void raise_flags(int flags) {
#if defined(_WIN32) && defined(__x86_64__)
  const auto bit = [flags](int flag, unsigned own) { return flags & flag ? own : 0; };
  _mm_setcsr(_mm_getcsr() | bit(FE_INVALID, _MM_EXCEPT_INVALID) |
             bit(FE_DIVBYZERO, _MM_EXCEPT_DIV_ZERO) | bit(FE_OVERFLOW, _MM_EXCEPT_OVERFLOW) |
             bit(FE_UNDERFLOW, _MM_EXCEPT_UNDERFLOW));
#else
  std::feraiseexcept(flags);
#endif
}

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
