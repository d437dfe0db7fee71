// An integer product of very few rows, which is limited by how fast the weights are read.
//
// Adding leftovers would take a second pass over the weights. So each sum is checked instead: the
// most that they can have changed it must be within their share of the error bound. It nearly
// always is, by far.
#include <cmath>
#include <vector>

#include "../environment.hpp"
#include "../pool.hpp"
#include "integers.hpp"

namespace fp8kit::core {
namespace {

constexpr Count tile_length = tile_groups * group_length;
constexpr Count longest_row = 1 << 16;
constexpr Count most_task = 1 << 20;  // weights, which later rows find in the second-level cache

int digits_of(const IntegerProduct& product) {
  return product.usual_digits() == 1 ? 1 : most_digits;
}

// The kernel reads a scale's code as a float32's fields, which leaves it too small by 2 to twice
// this power. The row makes up for one half of that, and the finished sum for the other.
int lift_for(const ScaleType& type) { return (127 - type.format.bias) / 2; }

struct SplitRow {
  // Returns false if the row is too extreme.
  bool fill(const IntegerProduct& product, Count row);

  Scratch<char> memory;
  const char* tiles = nullptr;
  float misses[tile_groups] = {};
  float least_error = 0;
};

bool SplitRow::fill(const IntegerProduct& product, Count row) {
  const Kernels& kernels = product.kernels;
  const Count depth = product.depth(), length = round_up(depth, tile_length), lanes = kernels.lanes;
  Scratch<float> value_memory, scale_memory;
  float* const values = value_memory.reserve(length);
  float* const scales =
      product.x.type == Type::code ? scale_memory.reserve(length / group_length) : nullptr;
  LineReader reader(product.x, kernels);
  if (reader.read_elements(row, {0, depth}, values)) return false;
  if (scales) reader.read_scales({row, 1}, {0, depth}, group_length, scales, 0);

  Count starts[tile_groups], lane_of[tile_groups];
  for (Count slot = 0; slot < tile_groups; ++slot) {
    const Count group = slot - slot % lanes + kernels.integers->group_of_lane(slot % lanes);
    starts[slot] = group * group_length, lane_of[group] = slot % lanes;
  }
  const int digits = digits_of(product);
  const float lift = std::ldexp(1.0f, lift_for(product.w.scale_type));
  char* next = memory.reserve_uncleared(length / tile_length * tile_size(digits));
  tiles = next;
  double missed[tile_groups] = {}, units = 0;
  for (Count first = 0; first < length; first += tile_length, next += tile_size(digits)) {
    Leftover leftovers[tile_length + 1];
    auto* const tile = reinterpret_cast<DigitTile*>(next);
    const Count count = kernels.integers->split({values, scales, first, starts, tile_groups, digits,
                                                 product.tolerance(), true, tile, leftovers});
    if (count < 0) return false;
    for (Count at = 0; at < count; ++at)  // scaling may have rounded one down to zero
      missed[lane_of[leftovers[at].at / group_length % tile_groups]] +=
          std::fabs(leftovers[at].value) + 0x1p-149;
    for (float& unit : tile->units) units += std::fabs(unit *= lift);
  }
  for (Count lane = 0; lane < lanes; ++lane)
    misses[lane] = missed[lane] * NibbleTable::largest * lift;
  // The kernel's products can underflow, and it reads the least power of two, 2^-127, as zero.
  const double largest_sum = units * group_length * (1 << (8 * digits - 1)) * NibbleTable::largest;
  least_error =
      (units ? 0x1p-120 : 0) + (product.w.scale_type.powers_of_two ? largest_sum * 0x1p-127 : 0);
  return true;
}

// How many of the last lines end so near to their array's end that the kernel would read past it.
Count count_near_end(const Matrix& w) {
  return std::min(w.shape[0], std::max(divide_up(row_overread, w.strides[0]),
                                       divide_up(tile_groups, w.scale_strides[0])));
}

}  // namespace

bool suits_packed_rows(const IntegerProduct& product) {
  const Matrix& w = product.w;
  const ScaleType& scale = w.scale_type;
  const Count most_rows =
      std::max<Count>(product.kernels.lanes / 8, 1) * (digits_of(product) == 1 ? 3 : 2);
  return product.rows() <= most_rows && product.depth() <= longest_row && w.strides[0] > 0 &&
         w.strides[1] == 1 && w.scale_strides[0] > 0 && w.scale_strides[1] == 1 &&
         w.block[0] == 1 && w.block[1] >= group_length && !(w.block[1] & (w.block[1] - 1)) &&
         scale.element == Type::code && scale.factor >= 0x1p-90f && scale.factor <= 0x1p40f;
}

void multiply_packed_rows(const IntegerProduct& product) {
  const DefaultFloatingPoint environment;
  const Count rows = product.rows(), columns = product.columns(), depth = product.depth();
  std::vector<SplitRow> split(rows);
  for (Count row = 0; row < rows; ++row)
    if (!split[row].fill(product, row))
      return void(std::fill_n(product.result, rows * columns, NAN));

  const Matrix& w = product.w;
  const ScaleType& scale = w.scale_type;
  const int rest = 127 - scale.format.bias - lift_for(scale);
  const float factor =
      std::ldexp(product.table.quantum * (scale.powers_of_two ? 1 : scale.factor), rest);
  const auto multiply = [&](Span lines, const char* bytes, Count stride, const char* scales,
                            Count scale_stride) {
    for (Count row = 0; row < rows; ++row)
      product.kernels.integers->multiply_row(
          {product.table, split[row].tiles, digits_of(product), bytes, scales, stride, scale_stride,
           lines.size, divide_up(depth, group_length), __builtin_ctzll(w.block[1] / group_length),
           23 - scale.format.mantissa_bits,
           std::uint32_t(scale.powers_of_two ? 127 + 100 : scale.format.max_code()),
           split[row].misses, split[row].least_error, product.tolerance(), factor,
           product.result + row * columns + lines.start});
  };

  const Count in_place = columns - count_near_end(w);
  const Count tasks = round_up(divide_up(in_place * depth, most_task), product.threads);
  const Parts parts{{0, in_place}, 4, tasks};
  run_tasks(tasks, product.threads, [&](Count task) {
    const DefaultFloatingPoint in_this_thread;
    const Span lines = parts[task];
    multiply(lines, w.data + lines.start * w.strides[0], w.strides[0],
             w.scales + lines.start * w.scale_strides[0], w.scale_strides[0]);
  });

  // The last lines are copied, each with its scales after it.
  const Count size = depth / 2, blocks = divide_up(depth, w.block[1]), stride = size + blocks;
  Scratch<char> memory;
  char* const copy = memory.reserve((columns - in_place) * stride + row_overread);
  for (Count line = in_place; line < columns; ++line) {
    std::memcpy(copy + (line - in_place) * stride, w.data + line * w.strides[0], size);
    std::memcpy(copy + (line - in_place) * stride + size, w.scales + line * w.scale_strides[0],
                blocks);
  }
  multiply({in_place, columns - in_place}, copy, stride, copy + size, stride);
}

}  // namespace fp8kit::core
