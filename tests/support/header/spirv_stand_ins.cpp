// Prints which builtin each conversion calls. Each stand-in returns its own number.
#include <cstdint>
#include <cstdio>

struct Half {
  std::uint16_t bits;
};
struct Bfloat {
  std::uint16_t bits;
};

#define SYCL_EXTERNAL
#define _Float16 Half
#define __bf16 Bfloat
#undef __FLT16_MANT_DIG__
#include <fp8kit/fp8.hpp>

template <>
struct fp8kit::is_float16<Half> : std::true_type {};
template <>
struct fp8kit::is_bfloat16<Bfloat> : std::true_type {};

std::uint8_t __builtin_spirv_ClampConvertFP16ToE4M3INTEL(Half) noexcept { return 1; }
std::uint8_t __builtin_spirv_ConvertFP16ToE4M3EXT(Half) noexcept { return 2; }
std::uint8_t __builtin_spirv_ClampConvertFP16ToE5M2INTEL(Half) noexcept { return 3; }
std::uint8_t __builtin_spirv_ConvertFP16ToE5M2EXT(Half) noexcept { return 4; }
std::uint8_t __builtin_spirv_ClampConvertBF16ToE4M3INTEL(Bfloat) noexcept { return 5; }
std::uint8_t __builtin_spirv_ConvertBF16ToE4M3EXT(Bfloat) noexcept { return 6; }
std::uint8_t __builtin_spirv_ClampConvertBF16ToE5M2INTEL(Bfloat) noexcept { return 7; }
std::uint8_t __builtin_spirv_ConvertBF16ToE5M2EXT(Bfloat) noexcept { return 8; }

using namespace fp8kit;

template <class T, class Number>
void print(Number x, saturation overflow, rounding mode = rounding::to_even) {
  std::printf("%d\n", T(x, mode, overflow).vals[0]);
}

template <class Number>
void print_four(Number x) {
  print<fp8_e4m3>(x, saturation::finite);
  print<fp8_e4m3>(x, saturation::none);
  print<fp8_e5m2>(x, saturation::finite);
  print<fp8_e5m2>(x, saturation::none);
}

int main() {
  const Half one{0x3C00};
  print_four(one);
  print_four(Bfloat{0x3F80});
  print<fp8_e4m3>(one, saturation::propagate);
  print<fp8_e4m3>(one, saturation::finite, rounding::toward_zero);
  print<fp8_e4m3>(Half{0xFE00}, saturation::finite);
  print<fp8_e4m3>(1.0f, saturation::finite);
}
