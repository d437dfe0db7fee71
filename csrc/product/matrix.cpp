#include "matrix.hpp"

#include <atomic>
#include <fp8kit/detail/decode.hpp>

#include "../pool.hpp"

namespace fp8kit::core {

Matrix Product::matrix(int side, Count number) const {
  const Factor& factor = factors[side];
  const int across = batch_rank, along = batch_rank + 1;
  Matrix found{settings.types[side],
               settings.formats[side],
               settings.scale_types[side],
               settings.packed[side],
               factor.data,
               factor.scales,
               {side ? columns : rows, depth},
               {factor.strides[across], factor.strides[along]},
               {factor.scale_strides[across], factor.scale_strides[along]},
               {factor.block[across], factor.block[along]}};
  for (int axis = batch_rank - 1; axis >= 0; number /= batch[axis--]) {
    const Count index = number % batch[axis];
    found.data += index * factor.strides[axis];
    found.scales += index / factor.block[axis] * factor.scale_strides[axis];
  }
  return found;
}

unsigned for_each_matrix(const Product& product, int threads,
                         const std::function<unsigned(Count, int)>& multiply) {
  // Reading a factor takes as long as multiplying it by a few lines does.
  const Count work = (product.rows + 8) * (product.columns + 8) * product.depth;
  const Count least_task = has_team() ? 1 << 19 : 1 << 21;
  const int useful = int(std::clamp<Count>(work / least_task, 1, threads));
  const Count matrices = product.matrices();
  std::atomic<unsigned> findings{0};
  // Threads take whole matrices where those are small and there are enough of them.
  if (matrices > 1 && work < 1 << 27 && (matrices >= 4 * threads || useful == 1)) {
    run_tasks(matrices, threads, [&](Count number) { findings |= multiply(number, 1); });
  } else {
    for (Count number = 0; number < matrices && !findings; ++number)
      findings |= multiply(number, useful);
  }
  return findings;
}

bool fill(NibbleTable& table, const Format& format) {
  const int exponent = format.min_exponent() - format.mantissa_bits;
  if (format.last_code() != 15 || std::abs(exponent) > 20) return false;
  table.quantum = std::ldexp(1.0f, exponent);
  for (int code = 0; code < 16; ++code) {
    const std::uint32_t bits = decode_float32(code, format);
    float value;
    std::memcpy(&value, &bits, 4);
    if (!(std::fabs(value / table.quantum) <= NibbleTable::largest)) return false;
    table.multiples[code] = std::int8_t(value / table.quantum);
  }
  return true;
}

const char* LineReader::contiguous(const char* from, Count stride, Count count, Count size) {
  if (stride == size || count == 1) return from;
  char* const to = gathered_.reserve(count * size);
  with_word(size, [&](auto word) { copy_words<decltype(word)>(from, stride, count, to, size); });
  return to;
}

void LineReader::read_scales(Span lines, Span k, Count step, float* to, Count to_stride) {
  const Count block = matrix_.block[1], first = k.start / block;
  const Count blocks = (k.end() - 1) / block - first + 1, count = divide_up(k.size, step);
  const Count phase = blocks > 1 ? k.start % block / step : 0;
  const Count repeats = blocks > 1 ? block / step : count;
  const Count* const strides = matrix_.scale_strides;
  const char* row =
      matrix_.scales + lines.start / matrix_.block[0] * strides[0] + first * strides[1];
  for (Count line = 0, within = lines.start % matrix_.block[0]; line < lines.size; ++line) {
    if (within++ == matrix_.block[0]) row += strides[0], within = 1;
    kernels_.spread(contiguous(row, strides[1], blocks, matrix_.scale_type.size()),
                    matrix_.scale_type, phase, repeats, count, to + line * to_stride);
  }
}

void LineReader::read_stored_scales(Span rows, Span blocks, float* to) {
  const auto [across, along] = matrix_.scale_strides;
  const Count size = matrix_.scale_type.size();
  const char* const from = matrix_.scales + rows.start * across + blocks.start * along;
  if (across == blocks.size * size && (along == size || blocks.size == 1))
    return kernels_.spread(from, matrix_.scale_type, 0, 1, rows.size * blocks.size, to);
  for (Count row = 0; row < rows.size; ++row)
    kernels_.spread(contiguous(from + row * across, along, blocks.size, size), matrix_.scale_type,
                    0, 1, blocks.size, to + row * blocks.size);
}

unsigned LineReader::read_values(Count line, Span k, float* to) {
  if (matrix_.type != Type::code) return read_elements(line, k, to);
  float* const factors = factors_.reserve(k.size);
  read_scales({line, 1}, k, 1, factors, 0);
  return read(line, k, factors, to);
}

unsigned LineReader::read(Count line, Span k, const float* factors, float* to) {
  const Span stored = matrix_.packed ? Span{k.start / 2, k.size / 2} : k;
  const char* from =
      contiguous(matrix_.data + line * matrix_.strides[0] + stored.start * matrix_.strides[1],
                 matrix_.strides[1], stored.size, size_of(matrix_.type));
  if (matrix_.type != Type::code) {
    kernels_.spread(from, {matrix_.type, false, {}, 1}, 0, 1, k.size, to);
    return 0;
  }
  if (matrix_.packed) {
    char* const codes = unpacked_.reserve(k.size);
    kernels_.unpack(from, k.size, codes);
    from = codes;
  }
  return kernels_.decode(matrix_.format,
                         {from, factors, reinterpret_cast<char*>(to), Type::float32, k.size});
}

}  // namespace fp8kit::core
