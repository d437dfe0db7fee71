// Rounds one value, and tells NumPy what happened.
#include <cfenv>
#include <cmath>
#include <cstring>
#include <fp8kit/detail/encode.hpp>

#include "../environment.hpp"
#include "dtype.hpp"

namespace fp8kit::core {

Entry Small::narrow(double value) const {
  std::uint64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const Code code = encode_float64(bits, cast);
  const double result = values[code];
  if (std::isnan(value)) return std::isnan(result) ? code : lost_nan;
  if (result == value) return code;
  if (std::isnan(result) && (std::isinf(value) || (!cast.format.is_signed && value <= 0)))
    return code | invalid;
  if (!std::isfinite(result) || (cast.format.nan == Nan::none && std::abs(value) >= overflows_from))
    return code | overflowed;
  return std::abs(value) < std::ldexp(1, cast.format.min_exponent()) ? code | underflowed : code;
}

bool Small::report(Entry flags) const {
  if (flags & lost_nan) {
    PyErr_Format(PyExc_ValueError, "a result is NaN, and %S has none", descr);
    return false;
  }
  if (flags >> 8)
    raise_flags((flags & divided ? FE_DIVBYZERO : 0) | (flags & invalid ? FE_INVALID : 0) |
                (flags & overflowed ? FE_OVERFLOW : 0) | (flags & underflowed ? FE_UNDERFLOW : 0));
  return true;
}

}  // namespace fp8kit::core
