#include "pairs.hpp"

#include <fp8kit/detail/decode.hpp>
#include <numeric>

namespace fp8kit::core {
namespace {

// Whatever is not a value of bfloat16 becomes NaN, which rules pairs out.
const ByteTables& tables_of(const Format& format) {
  static thread_local struct {
    Format format;
    ByteTables tables;
  } latest[2];
  for (const auto& each : latest)
    if (each.format == format) return each.tables;
  latest[1] = latest[0];
  latest[0].format = format;
  for (int code = 0; code < 256; ++code) {
    std::uint32_t bits = code > format.last_code() ? 1 : decode_float32(code, format);
    if (bits & 0xffff) bits = Float32::quiet_nan;
    latest[0].tables.high[code] = bits >> 24;
    latest[0].tables.low[code] = bits >> 16;
  }
  return latest[0].tables;
}

// The power of two at or below a float32 magnitude, or -127 for a subnormal and 128 for NaN.
int exponent_of(std::uint32_t bits) { return int(bits >> 23) - 127; }

}  // namespace

PairStrips::PairStrips(const Product& product, const Kernels& kernels)
    : product_(product), kernels_(kernels) {
  for (int at = 0; at < 2; ++at) {
    const Type type = product.settings.types[at];
    const Count* const strides = product.factors[at].strides + product.batch_rank;
    const Count block = product.factors[at].block[product.batch_rank + 1];
    Side& side = sides_[at];
    side.is_coded = type == Type::code;
    side.is_folded = side.is_coded && product.settings.scale_types[at].powers_of_two &&
                     (block == 1 || block % 2 == 0);
    is_suitable_ &= side.is_coded || type == Type::bfloat16;
    is_suitable_ &= strides[0] == size_of(type) || strides[1] == size_of(type);
    if (side.is_coded) side.tables = tables_of(product.settings.formats[at]);
    if (!side.is_folded && block < product.depth) period_ = std::gcd(period_, block);
  }
  if (!period_) period_ = length;
  is_suitable_ &= period_ % 2 == 0 && period_ >= shortest_period;
}

// The instruction flushes subnormals to zero. There are none while the least values are normal and
// their product is at least 2^-110, since every sum is then a multiple of 2^-124.
//
// Scaling the sums and not the values moves the place where a result can underflow, by at most
// 2^-150. Magnitudes below 2^22 keep what that grows to inside the error bound's 2^-126, and
// prevent overflow.
bool PairStrips::can_serve() {
  const std::lock_guard lock(extents_);
  for (const Side& side : sides_) {
    const int values = exponent_of(side.values.greatest) + 1;
    const int scales = exponent_of(side.scales.greatest) + 1;
    if (exponent_of(side.values.least) < -126 || std::max({values, scales, values + scales}) > 22)
      return false;
  }
  return is_suitable_ &&
         exponent_of(sides_[0].values.least) + exponent_of(sides_[1].values.least) >= -110;
}

PairStrips::Widener::Widener(PairStrips& shared, int side, Count number)
    : shared_(shared),
      side_(side),
      matrix_(shared.product_.matrix(side, number)),
      scales_(matrix_, shared.kernels_) {}

unsigned PairStrips::Widener::widen(Span all_lines, Span k, float* strip) {
  Side& side = shared_.sides_[side_];
  const Kernels& kernels = shared_.kernels_;
  const Count period = shared_.period_, block = matrix_.block[1];
  const auto [across, along] = matrix_.strides;
  kernels.make_pairs({matrix_.data + all_lines.start * across + k.start * along, across, along,
                      all_lines.size, k.size, side.is_coded ? &side.tables : nullptr},
                     strip);
  Extent values, of_scales;
  for_each_piece(all_lines, lines, [&](Span some) {
    const float* const scales = side.is_coded ? scales_.of(some, k) : nullptr;
    values |= side.is_folded ? kernels.finish_pairs(strip, k.size, scales, block, k.start % block)
                             : kernels.finish_pairs(strip, k.size, nullptr, length, 0);
    float* to = strip + pair_scales;
    for (Count at = k.start; at < k.end(); at += period - at % period, to += lines) {
      if (scales && !side.is_folded)
        std::copy_n(scales + (at / block - k.start / block) * lines, lines, to);
      else
        std::fill_n(to, lines, 1.0f);
    }
    for (const float* scale = strip + pair_scales; scale < to; ++scale) {
      std::uint32_t bits;
      std::memcpy(&bits, scale, 4);
      of_scales.greatest = std::max(of_scales.greatest, bits & Float32::magnitude_mask);
    }
    strip += stride;
    return true;
  });
  const std::lock_guard lock(shared_.extents_);
  side.values |= values, side.scales |= of_scales;
  return 0;
}

}  // namespace fp8kit::core
