// What the two drivers of integer products share: `integers.cpp` and `integer_rows.cpp`.
//
// The error bound allows K + 8 roundings of 2^-24 for each product. They are spent like this:
//   3K / 8   on what fixed point drops from an element. One that would lose more is a leftover.
//   K / 16   on adding up the groups
//   K / 2    on adding the leftovers as floats, or else 3K / 8 on leaving their errors out
//   8        on scaling
#pragma once

#include "matrix.hpp"

namespace fp8kit::core {

struct IntegerProduct {
  Matrix x, w;
  const NibbleTable& table;
  float* result;
  const Kernels& kernels;
  int threads;

  Count rows() const { return x.shape[0]; }
  Count columns() const { return w.shape[0]; }
  Count depth() const { return x.shape[1]; }
  float tolerance() const { return std::min<Count>(depth(), 1 << 14) * 0.375f * 0x1p-24f; }

  // The fewest digits that hold nearly all elements of x's type.
  int usual_digits() const {
    if (x.type != Type::code) return x.type == Type::bfloat16 ? 2 : most_digits;
    return (1 << x.format.exponent_bits) + x.format.mantissa_bits <= 7 ? 1 : 2;
  }
};

// Whether `multiply_packed_rows` takes the weights' layout, and is quicker than panels.
bool suits_packed_rows(const IntegerProduct& product);

// Multiplies each row by the weights where they lie. Sums that it cannot vouch for are not finite.
void multiply_packed_rows(const IntegerProduct& product);

}  // namespace fp8kit::core
