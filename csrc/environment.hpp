#pragma once

#include <cfenv>

namespace fp8kit::core {

// Rounds to nearest and keeps subnormals while it lives, whatever the thread was set to.
class DefaultFloatingPoint {
 public:
  DefaultFloatingPoint() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace fp8kit::core
