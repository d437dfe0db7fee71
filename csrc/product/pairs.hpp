// Strips of bfloat16 pairs, for the instruction that adds two of their products to a float32 sum.
//
// Codes are exact in bfloat16, and so are codes times powers of two. Other scales multiply the
// sums instead, once in each period: a stretch of K in which neither factor's scales change.
#pragma once

#include <mutex>

#include "strip_scales.hpp"

namespace fp8kit::core {

class PairStrips {
 public:
  static constexpr Count lines = pair_lines, length = pair_length, stride = pair_stride;
  static constexpr Count column_unit = pair_lines, most_columns = 8 * pair_tile_strips * lines;

  PairStrips(const Product& product, const Kernels& kernels);

  // Whether the types, layouts and blocks allow pairs, and no value so far has ruled them out.
  bool can_serve();

  void multiply(const StripRun& run, Count k) const {
    kernels_.multiply_pairs({run, period_, k % period_});
  }

  class Widener {
   public:
    Widener(PairStrips& shared, int side, Count number);
    unsigned widen(Span lines, Span k, float* strips);

   private:
    PairStrips& shared_;
    const int side_;
    const Matrix matrix_;
    StripScales<pair_lines> scales_;
  };

 private:
  struct Side {
    bool is_coded, is_folded;  // the second says that the pairs hold their scales
    ByteTables tables;
    Extent values, scales;  // of all that has been widened
  };

  const Product& product_;
  const Kernels& kernels_;
  bool is_suitable_ = true;
  Count period_ = 0;
  Side sides_[2];
  std::mutex extents_;
};

}  // namespace fp8kit::core
