// SYCL's three class templates. They are classes, since C++17 deduces no argument of an alias.
#pragma once

#include "basic_fp8.hpp"
#include "limits.hpp"

namespace fp8kit::detail {

// How many numbers a constructor is given, or no type if its first argument holds none.
template <class First, class... Rest>
using Count = std::enable_if_t<
    is_number<typename Pack<First>::Element>,
    std::integral_constant<std::size_t, (Pack<First>::size + ... + is_number<Rest>)>>;

}  // namespace fp8kit::detail

// Each adds nothing to its `basic_fp8`, and converts to and from that implicitly.
#define FP8KIT_SYCL_TYPE(Name, ...)                                                         \
  namespace fp8kit {                                                                        \
  template <std::size_t N>                                                                  \
  class Name : public basic_fp8<fp8_format<__VA_ARGS__>, N> {                               \
    using Base = basic_fp8<fp8_format<__VA_ARGS__>, N>;                                     \
                                                                                            \
   public:                                                                                  \
    using Base::Base;                                                                       \
    Name() = default;                                                                       \
    FP8KIT_INLINE constexpr Name(const Base& same) : Base(same) {}                          \
    template <class Number, std::enable_if_t<N == 1 && detail::is_number<Number>, int> = 0> \
    FP8KIT_INLINE Name& operator=(Number number) {                                          \
      return *this = Name(number);                                                          \
    }                                                                                       \
    template <class... Codes, class = decltype(Base::from_codes(Codes()...))>               \
    FP8KIT_INLINE static constexpr Name from_codes(Codes... codes) {                        \
      return Base::from_codes(codes...);                                                    \
    }                                                                                       \
  };                                                                                        \
  template <class First, class... Rest, class Count = detail::Count<First, Rest...>>        \
  Name(First, Rest...) -> Name<Count::value>;                                               \
  template <class Number, std::size_t N, class... Rest>                                     \
  Name(const Number (&)[N], Rest...) -> Name<N>;                                            \
  }                                                                                         \
  template <>                                                                               \
  class std::numeric_limits<fp8kit::Name<1>> : public fp8kit::detail::Limits<fp8kit::Name<1>> {};

// In Python, their formats are e4m3fn, e5m2 and e8m0fnu.
FP8KIT_SYCL_TYPE(fp8_e4m3_x, 4, 3, nan_encoding::all_ones)
FP8KIT_SYCL_TYPE(fp8_e5m2_x, 5, 2)
FP8KIT_SYCL_TYPE(fp8_e8m0_x, 8, 0, nan_encoding::all_ones, 127, false, false, false)

#undef FP8KIT_SYCL_TYPE
