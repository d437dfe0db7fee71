#include "reader.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace fp8kit::core {
namespace {

// Rows shorter than this are copied together, so that kernels get long runs.
constexpr Count short_row = 64;

// The type in which kernels get the source: an exact one for casts, and float32 for scaling.
Type working_type(const Settings& settings) {
  const Type source = settings.source;
  if (settings.verb == Verb::decode || settings.verb == Verb::dequantize) return source;
  if (settings.verb == Verb::round_scales) return Type::float32;
  if (source == Type::float16 || source == Type::bfloat16 || source == Type::float32) return source;
  const bool exact = settings.verb == Verb::encode || settings.verb == Verb::round;
  return exact && size_of(source) >= 4 ? Type::float64 : Type::float32;
}

template <class Word>
Word swapped(Word word) {
  if constexpr (sizeof word == 2) return __builtin_bswap16(word);
  if constexpr (sizeof word == 4) return __builtin_bswap32(word);
  if constexpr (sizeof word == 8) return __builtin_bswap64(word);
  return word;
}

template <class From, class Convert>
void transform(const char* from, Count count, char* to, Convert convert) {
  for (Count at = 0; at < count; ++at) {
    From value;
    std::memcpy(&value, from + at * sizeof value, sizeof value);
    const auto result = convert(value);
    std::memcpy(to + at * sizeof result, &result, sizeof result);
  }
}

// `height` strided rows, each `pitch` bytes after the last in the source and `to_pitch` in the
// copy.
struct Rows {
  Count height, pitch, to_pitch, length, stride;
};

template <class Word>
void copy_rows(const char* from, const Rows rows, char* to) {
  if (rows.stride == sizeof(Word) && rows.height == 1) {
    std::memcpy(to, from, rows.length * sizeof(Word));
    return;
  }
  // Eight columns at a time stay in an eight-way cache, even when the stride is a power of two.
  const auto copy = [&](Count first, Count count) {
    for (Count row = 0; row < rows.height; ++row)
      for (Count at = first; at < first + count; ++at)
        std::memcpy(to + row * rows.to_pitch + at * sizeof(Word),
                    from + row * rows.pitch + at * rows.stride, sizeof(Word));
  };
  Count first = 0;
  for (; first + 8 <= rows.length; first += 8) copy(first, 8);
  copy(first, rows.length - first);
}

// A double that rounds to any format as the integer does: bits that do not fit become one set bit.
template <class Integer>
double to_sticky_double(Integer value) {
  if constexpr (sizeof value == 8) {
    const bool fits = double(value) < 0x1p53 && double(value) > -0x1p53;
    if (!fits && (value & 0x7ff)) value = (value & ~Integer(0x7ff)) | 0x800;
  }
  return double(value);
}

template <class Integer>
void convert_integers(const char* from, Count count, char* to, Type type) {
  if (type == Type::float64) {
    transform<Integer>(from, count, to, [](Integer value) { return to_sticky_double(value); });
  } else {
    transform<Integer>(from, count, to, [](Integer value) { return float(value); });
  }
}

float to_finite_float(double value) {
  return float(std::isinf(value) ? value : std::clamp<double>(value, -FLT_MAX, FLT_MAX));
}

}  // namespace

Reader::Reader(const Request& request, const Grid& grid, const Kernels& kernels)
    : request_(request), grid_(grid), kernels_(kernels), type_(working_type(request.settings)) {}

unsigned Reader::read(const Box& tile) {
  const Settings& settings = request_.settings;
  const int last = grid_.last;
  const Count size = size_of(settings.source);
  Count count = 1;
  tile_ = &tile;
  data_ = request_.source;
  for (int axis = 0; axis <= last; ++axis) {
    data_ += tile.start[axis] * grid_.strides[axis];
    strides_[axis] = grid_.strides[axis];
    count *= tile.size[axis];
  }
  const bool converts = type_ != settings.source;
  const bool dense_rows = strides_[last] == size && !settings.source_is_swapped;
  is_packed_ = dense_rows && count == tile.size[last];

  if (!is_packed_ && (!dense_rows || converts || tile.size[last] < short_row)) {
    const char* const from = data_;
    char* const to = gathered_.reserve(count * size);
    pack(to, size);
    // Rows that differ only along the dense axis are copied together.
    const int across = grid_.dense_axis;
    Rows rows{1, 0, 0, tile.size[last], grid_.strides[last]};
    Count step[max_rank];
    std::fill_n(step, last, 1);
    if (across >= 0) {
      rows.height = step[across] = tile.size[across];
      rows.pitch = grid_.strides[across];
      rows.to_pitch = strides_[across];
    }
    with_word(size, [&](auto word) {
      using Word = decltype(word);
      for_each_row(tile, last, step, [&](const Count* index) {
        Count offset = 0;
        for (int axis = 0; axis < last; ++axis)
          offset += (index[axis] - tile.start[axis]) * grid_.strides[axis];
        copy_rows<Word>(from + offset, rows, to + (at(index) - data_));
      });
      if (settings.source_is_swapped) transform<Word>(to, count, to, swapped<Word>);
    });
  }
  if (!converts) return 0;
  const char* const from = data_;
  char* const to = converted_.reserve(count * size_of(type_));
  pack(to, size_of(type_));
  return convert(from, count, to);
}

// From here on the current tile is found at `to`, in C order.
void Reader::pack(char* to, Count size) {
  data_ = to;
  is_packed_ = true;
  for (int axis = grid_.last; axis >= 0; --axis) {
    strides_[axis] = size;
    size *= tile_->size[axis];
  }
}

unsigned Reader::convert(const char* from, Count count, char* to) const {
  switch (request_.settings.source) {
    case Type::code:
      return kernels_.decode(request_.settings.source_format, {from, nullptr, to, type_, count});
    case Type::float16:
    case Type::bfloat16:
      // These are converted only when they are given scales, which `spread` widens to float32.
      kernels_.spread(from, {request_.settings.source, false, {}, 1}, 0, 1, count,
                      reinterpret_cast<float*>(to));
      break;
    case Type::float32: break;
    case Type::float64:
      transform<double>(from, count, to, [](double value) { return to_finite_float(value); });
      break;
    case Type::boolean:
      transform<std::uint8_t>(from, count, to, [](int byte) { return float(byte != 0); });
      break;
    case Type::int8: convert_integers<std::int8_t>(from, count, to, type_); break;
    case Type::uint8: convert_integers<std::uint8_t>(from, count, to, type_); break;
    case Type::int16: convert_integers<std::int16_t>(from, count, to, type_); break;
    case Type::uint16: convert_integers<std::uint16_t>(from, count, to, type_); break;
    case Type::int32: convert_integers<std::int32_t>(from, count, to, type_); break;
    case Type::uint32: convert_integers<std::uint32_t>(from, count, to, type_); break;
    case Type::int64: convert_integers<std::int64_t>(from, count, to, type_); break;
    case Type::uint64: convert_integers<std::uint64_t>(from, count, to, type_); break;
  }
  return 0;
}

}  // namespace fp8kit::core
