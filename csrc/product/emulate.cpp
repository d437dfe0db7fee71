#include <algorithm>
#include <atomic>
#include <cmath>
#include <fp8kit/detail/decode.hpp>
#include <utility>

#include "../environment.hpp"
#include "../grid.hpp"
#include "../pool.hpp"
#include "../scratch.hpp"
#include "../system.hpp"
#include "product.hpp"

namespace fp8kit::core {
namespace {

constexpr Count area = group_tile * group_tile;
constexpr Count least_task = 1 << 20;  // products
// So far below every true exponent that a product with zero never sets the alignment.
constexpr std::int32_t exponent_of_zero = -1000;

// See `GroupRun`. Products of such values are exact in float32, and too small to make it overflow.
bool is_short(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, 4);
  const float size = std::fabs(value);
  return size == 0 || (bits % 4096 == 0 && size > 0x1p-40f && size < 0x1p40f);
}

// The value and the exponent of each code of a format.
struct Codes {
  explicit Codes(const Format& format) {
    for (int code = 0; code < 256; ++code) {
      const std::uint32_t bits = decode_float32(code, format);
      std::memcpy(&values[code], &bits, 4);
      const int exponent = std::max(int(bits >> 23 & 255) - 127, format.min_exponent());
      exponents[code] = bits << 1 ? exponent : exponent_of_zero;
    }
  }

  float values[256];
  std::int32_t exponents[256];
};

// One factor's share of a tile: up to `group_tile` rows or columns of one matrix.
class Side {
 public:
  Side(const Product& product, int which, const Codes& codes)
      : product_(product),
        factor_(product.factors[which]),
        which_(which),
        codes_(codes),
        values(values_.reserve(product.settings.group * group_tile)) {}

  void move_to(Count matrix, Count first, Count end) {
    const int outer = product_.batch_rank;
    first_ = first;
    count = std::min(group_tile, end - first);
    const Matrix origin = product_.matrix(which_, matrix);
    data_ = origin.data + first * factor_.strides[outer];
    scales_ = origin.scales;
  }

  void read_group(Count start) {
    const Count* const strides = factor_.strides + product_.batch_rank;
    const Count across = strides[0], along = strides[1], lines = count;
    const ProductSettings& settings = product_.settings;
    const bool is_float = settings.types[which_] == Type::float32;
    const bool needs_exponents = settings.method == Method::tensor_core;
    int short_ones = true, all_bits = 0;
    for (Count k = 0; k < settings.group; ++k) {
      const bool is_padding = start + k >= product_.depth;
      const char* const from = is_padding ? nullptr : data_ + (start + k) * along;
      float* const line = values + k * group_tile;
      for (Count at = 0; at < lines; ++at) {
        if (is_float) {
          line[at] = 0;
          if (from) std::memcpy(line + at, from + at * across, 4);
        } else {
          const std::uint8_t code = from ? from[at * across] : 0;
          all_bits |= code;
          line[at] = from ? codes_.values[code] : 0;  // not every format has a code for zero
          if (needs_exponents) exponents[k * group_tile + at] = codes_.exponents[code];
        }
      }
    }
    if (settings.group == 1)
      for (Count at = 0; at < lines; ++at) short_ones &= is_short(values[at]);
    are_short = short_ones;
    has_bad_code |= all_bits > settings.formats[which_].last_code();
  }

  void read_scales(Count k, const Kernels& kernels) {
    const Count* const strides = factor_.scale_strides + product_.batch_rank;
    const Count* const block = factor_.block + product_.batch_rank;
    const ScaleType type = product_.settings.scale_types[which_];
    const char* const line = scales_ + k / block[1] * strides[1];
    char stored[group_tile * 4];
    for (Count at = 0; at < count; ++at)
      std::memcpy(stored + at * type.size(), line + (first_ + at) / block[0] * strides[0],
                  type.size());
    kernels.spread(stored, type, 0, 1, count, scales);
  }

 private:
  const Product& product_;
  const Factor& factor_;
  const int which_;
  const Codes& codes_;
  const char *data_ = nullptr, *scales_ = nullptr;
  Count first_ = 0;
  Scratch<float> values_;

 public:
  Count count = 0;
  float* const values;
  alignas(64) std::int32_t exponents[area] = {};  // for a tensor core, whose groups are short
  float scales[group_tile + scratch_margin] = {};
  bool are_short = true, has_bad_code = false;
};

// Computes one tile of the result at a time, over all of K.
struct TileEmulator {
  TileEmulator(const Product& product, const Kernels& kernels, const Codes (&codes)[2])
      : product(product), kernels(kernels), a(product, 0, codes[0]), b(product, 1, codes[1]) {}

  void compute(Count matrix, Count top, Count left) {
    a.move_to(matrix, top, product.rows);
    b.move_to(matrix, left, product.columns);
    float* const result = product.result + (matrix * product.rows + top) * product.columns + left;
    for_each(result, [](float& sum, float& total, float) { sum = std::exchange(total, 0.0f); });

    const ProductSettings& settings = product.settings;
    const Count group = settings.group, period = settings.period;
    for (Count start = 0; start < product.depth; start += period) {
      for (Count k = start; k < std::min(start + period, product.depth); k += group) {
        a.read_group(k);
        b.read_group(k);
        const GroupRun run{
            {a.values, b.values}, {a.exponents, b.exponents}, sums, a.count, b.count, group,
            settings.kept_bits,   a.are_short && b.are_short};
        if (settings.method == Method::tensor_core) {
          kernels.add_group(run);
        } else {
          kernels.accumulate(settings.sum, run);
        }
      }
      a.read_scales(start, kernels);
      b.read_scales(start, kernels);
      for_each(result, [](float& sum, float& total, float scale) {
        total = fused_multiply_add(std::exchange(sum, 0.0f), scale, total);
        if (std::isnan(total)) total = NAN;  // CPUs differ in the sign of a NaN that they make
      });
    }
  }

  template <class Step>
  void for_each(float* result, Step step) {
    for (Count row = 0; row < a.count; ++row)
      for (Count column = 0; column < b.count; ++column)
        step(sums[row * group_tile + column], result[row * product.columns + column],
             a.scales[row] * b.scales[column]);
  }

  const Product& product;
  const Kernels& kernels;
  Side a, b;
  alignas(64) float sums[area] = {};
};

}  // namespace

unsigned emulate(const Product& product, const Kernels& kernels, int threads) {
  const Codes codes[2] = {Codes(product.settings.formats[0]), Codes(product.settings.formats[1])};
  const Count down = divide_up(product.rows, group_tile);
  const Count across = divide_up(product.columns, group_tile);
  const Count tiles = product.matrices() * down * across;
  const Count work = std::min(product.rows, group_tile) * group_tile * product.depth;
  const Count share = divide_up(least_task, work);

  std::atomic<unsigned> findings{0};
  run_tasks(divide_up(tiles, share), threads, [&](Count task) {
    const DefaultFloatingPoint environment;
    const auto tile = std::make_unique<TileEmulator>(product, kernels, codes);
    for (Count at = task * share; at < std::min((task + 1) * share, tiles); ++at)
      tile->compute(at / across / down, at / across % down * group_tile, at % across * group_tile);
    if (tile->a.has_bad_code || tile->b.has_bad_code) findings = found_bad_code;
  });
  return findings;
}

}  // namespace fp8kit::core
