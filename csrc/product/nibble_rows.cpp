// The quickest way for packed codes: each line meets a row of floats straight from its bytes.
#include <algorithm>
#include <cmath>
#include <fp8kit/detail/decode.hpp>

#include "../environment.hpp"
#include "../grid.hpp"
#include "../pool.hpp"
#include "../scratch.hpp"
#include "product.hpp"

namespace fp8kit::core {
namespace {

constexpr Count most_rows = 8;  // beyond that, widening each line once for all rows is quicker
constexpr Count least_task = 256 << 10;  // codes

// Whether the codes fill the table, and bfloat16 holds their values.
bool fill(NibbleTable& table, const Format& format) {
  for (int code = 0; code < 16; ++code) {
    const std::uint32_t bits = decode_float32(code, format);
    table.high[code] = bits >> 24;
    table.low[code] = bits >> 16;
  }
  return format.last_code() == 15 && format.min_exponent() - format.mantissa_bits >= -24 &&
         format.bias >= -15;
}

// The value of each scale's code, or NaN for one so extreme that a sum could be lost before it.
void fill_scales(NibbleTable& table, const ScaleType& type, const Kernels& kernels) {
  char codes[256];
  for (int code = 0; code < 256; ++code) codes[code] = char(code);
  kernels.spread(codes, type, 0, 1, 256, table.scales);
  for (float& scale : table.scales)
    if (!kernels.are_moderate(&scale, 1)) scale = NAN;
}

// Puts a row in the order in which `dot_nibbles` meets the codes.
void reorder(const char* row, Count length, float* to) {
  for (Count at = 0; at < length; ++at) {
    const Count side = at / 32 % 2, parity = at / 16 % 2, second = at / 8 % 2, lane = at % 8;
    const Count code = (lane / 4 * 2 + side) * nibble_group + lane % 4 * 4 + second * 2 + parity;
    std::memcpy(to + at, row + (at - at % nibble_step + code) * 4, 4);
  }
}

}  // namespace

bool multiply_nibble_rows(const Product& product, const Kernels& kernels, int threads) {
  const Factor& w = product.factors[1];
  const ScaleType& scale_type = product.settings.scale_types[1];
  const Count depth = product.depth;
  const int shift = w.block[1] > nibble_group;
  const bool wide = scale_type.element == Type::float32;
  NibbleTable table;
  if (!kernels.dot_nibbles || product.rows > most_rows || depth % nibble_step ||
      w.block[1] != nibble_group << shift || !(wide || scale_type.element == Type::code) ||
      !fill(table, product.settings.formats[1]))
    return false;
  const DefaultFloatingPoint environment;
  if (!wide) fill_scales(table, scale_type, kernels);
  Scratch<float> rows, results;
  float* const x = rows.reserve(product.rows * depth);
  float* const sums = results.reserve(product.rows * product.columns);
  for (Count row = 0; row < product.rows; ++row)
    reorder(product.factors[0].data + row * product.factors[0].strides[0], depth, x + row * depth);

  const Count width = divide_up(least_task, depth);
  run_tasks(divide_up(product.columns, width), threads, [&](Count task) {
    const DefaultFloatingPoint in_this_thread;
    for (Count line = task * width; line < std::min((task + 1) * width, product.columns); ++line) {
      const auto* const scales =
          reinterpret_cast<const std::uint8_t*>(w.scales + line / w.block[0] * w.scale_strides[0]);
      const bool moderate =
          !wide || kernels.are_moderate(reinterpret_cast<const float*>(scales), depth / w.block[1]);
      for (Count row = 0; row < product.rows; ++row)
        sums[row * product.columns + line] =
            !moderate ? NAN
                      : kernels.dot_nibbles({&table, w.data + line * w.strides[0], scales, wide,
                                             shift, x + row * depth, depth});
    }
  });
  // This way gives NaN or Inf wherever it could be wrong.
  const Count size = product.rows * product.columns;
  if (!std::all_of(sums, sums + size, [](float sum) { return std::isfinite(sum); })) return false;
  for (Count at = 0; at < size; ++at) product.result[at] += sums[at];
  return true;
}

}  // namespace fp8kit::core
