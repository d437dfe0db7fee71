// Turning lines of memory into the lanes of vectors.
#pragma once

#include "floats.hpp"

namespace fp8kit::core::FP8KIT_ISA {

#ifdef FP8KIT_VECTOR_BYTES
// Reads four words at `line(i)` for each lane i. Vector j receives word j of every line.
template <class Line>
FP8KIT_INLINE void load_transposed(Line line, U32* words) {
  U32 rows[4], mixed[4];
  FP8KIT_UNROLLED(int row = 0; row < 4; ++row)
  rows[row] = load_parts([&](int part) FP8KIT_LAMBDA { return line(4 * part + row); });
  zip_words(rows[0], rows[2], mixed);
  zip_words(rows[1], rows[3], mixed + 2);
  zip_words(mixed[0], mixed[2], words);
  zip_words(mixed[1], mixed[3], words + 2);
}
#endif

}  // namespace fp8kit::core::FP8KIT_ISA
