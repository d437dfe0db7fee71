// Codes of four bits or fewer, two to a byte, with the even one in the low half.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

// Compilers turn both of these loops into vector code. `count` is that of the codes, and even.
inline void pack(const char* __restrict codes, Count count, char* __restrict bytes) {
  for (Count at = 0; at < count / 2; ++at) {
    const auto pair = load<std::uint16_t>(codes + 2 * at);
    bytes[at] = char(pair | pair >> 4);
  }
}

inline void unpack(const char* __restrict bytes, Count count, char* __restrict codes) {
  for (Count at = 0; at < count / 2; ++at) {
    const std::uint16_t byte = std::uint8_t(bytes[at]);
    store(codes + 2 * at, std::uint16_t((byte | byte << 4) & 0x0f0f));
  }
}

#ifdef FP8KIT_VECTOR_BYTES
// Turns words of 8 codes into small integers: those of the even codes, and those of the odd ones.
class Unpacker {
 public:
  FP8KIT_INLINE Unpacker(const NibbleTable& table, int bias)
      : table_(repeat_part(table.multiples) + bytes(bias)), low_(opaque(bytes(15))) {}

  FP8KIT_INLINE void operator()(U32 codes, U8* weights) const {
    weights[0] = look_up(table_, U8(codes) & low_);
    weights[1] = look_up(table_, U8(codes >> 4) & low_);
  }

 private:
  U8 table_, low_;
};
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
