// The queries in plain C++, with a program's own 16-bit types where the compiler has none.
#include <array>
#include <cfenv>
#include <fp8kit/fp8.hpp>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#if defined(__x86_64__) && defined(__FLT16_MANT_DIG__)
using Half = _Float16;
#else
struct Half {
  std::uint16_t bits;
};
template <>
struct fp8kit::is_float16<Half> : std::true_type {};
#endif

struct Bfloat {
  std::uint16_t bits;
};
template <>
struct fp8kit::is_bfloat16<Bfloat> : std::true_type {};

template <class T>
using Array = std::array<T, 2>;

#include "queries.hpp"

static_assert(!std::is_convertible_v<float, fp8_e4m3> && !std::is_convertible_v<fp8_e4m3, float>);
static_assert(!std::is_constructible_v<fp8_e4m3, long double>, "it would be rounded twice");
static_assert(!std::is_constructible_v<fp8_e4m3, float, float>);
static_assert(!std::is_constructible_v<fp8_e4m3_x2, float>);
static_assert(!std::is_constructible_v<float, fp8_e4m3_x2>);

int main() {
  // No answer may depend on the floating-point environment, so this one is as unusual as can be.
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040);  // subnormal operands and results are zero
#endif
  serve([](std::vector<Query>& queries) {
    for (Query& query : queries) answer(query);
  });
}
