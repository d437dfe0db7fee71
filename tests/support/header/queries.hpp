// Answers questions about <fp8kit/fp8.hpp>, the same way on a host and on a device.
//
// The includer defines Half, Bfloat and Array, and __init__.py writes formats.hpp.
#pragma once

#include <cstdio>
#include <fp8kit/fp8.hpp>
#include <vector>

#ifdef __CUDACC__
#define DEVICE __host__ __device__ __noinline__
#else
#define DEVICE __attribute__((noinline))
#endif

using namespace fp8kit;
using std::uint64_t;

#include "formats.hpp"

enum class Verb : std::uint8_t {
  encode,
  decode,
  limits,
  encode_pair,
  decode_pair,
  construct,
  assign,
  encode_row,  // this and the rest are about a `Row`
  decode_row,
  quantize,
  dequantize,
  tensor_scale,
  continued
};
constexpr int by_offset = 5, by_seed = 7;  // the modes that are no `rounding`

// The answer replaces `words`, and `seed` if that advances.
struct Query {
  uint64_t words[2], seed, offset;
  Verb verb;
  std::uint8_t format, type, mode, overflow, form, unused[2];
};

template <class T>
DEVICE T read(uint64_t word) {
  T value;
  __builtin_memcpy(static_cast<void*>(&value), &word, sizeof value);
  return value;
}

template <class T>
DEVICE uint64_t word_of(T value) {
  uint64_t word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  return word;
}

DEVICE rounding rounding_of(const Query& query) {
  constexpr rounding roundings[] = {rounding::to_even, rounding::to_away,  rounding::toward_zero,
                                    rounding::upward,  rounding::downward, rounding{},
                                    rounding::to_odd};
  return roundings[query.mode];
}

template <class T, class... Values>
DEVICE T encode(Query& query, const Values&... values) {
  constexpr saturation overflows[] = {saturation::none, saturation::finite, saturation::propagate};
  const saturation overflow = overflows[query.overflow];
  if (query.mode == by_offset)
    return T(values..., stochastic_at(query.seed, query.offset), overflow);
  if (query.mode != by_seed) return T(values..., rounding_of(query), overflow);
  auto seed = std::uint32_t(query.seed);
  const T result(values..., stochastic_seed(&seed), overflow);
  query.seed = seed;
  return result;
}

template <class T, class Number>
DEVICE void convert(Query& query) {
  uint64_t& word = query.words[0];
  if (query.verb == Verb::encode) word = encode<T>(query, read<Number>(word)).vals[0];
  if (query.verb == Verb::decode) word = word_of(static_cast<Number>(T::from_codes(word)));
  if (query.verb == Verb::construct) word = T(read<Number>(word)).vals[0];
  if (query.verb == Verb::assign) {
    T value;
    word = (value = read<Number>(word)).vals[0];
  }
}

template <class Pair, class Number>
DEVICE void convert_pair(Query& query) {
  const Number numbers[] = {read<Number>(query.words[0]), read<Number>(query.words[1])};
  Array<Number> array;
  __builtin_memcpy(static_cast<void*>(&array), numbers, sizeof array);
  if (query.verb == Verb::decode_pair) {
    array = static_cast<Array<Number>>(Pair::from_codes(query.words[0], query.words[1]));
    query.words[0] = word_of(array);
  } else {
    query.words[0] = word_of(query.form == 0   ? encode<Pair>(query, numbers[0], numbers[1])
                             : query.form == 1 ? encode<Pair>(query, numbers)
                                               : encode<Pair>(query, array));
  }
}

template <class T>
DEVICE void limit(Query& query) {
  using L = std::numeric_limits<T>;
  constexpr int limits[] = {L::max().vals[0],      L::lowest().vals[0],
                            L::min().vals[0],      L::denorm_min().vals[0],
                            L::epsilon().vals[0],  L::round_error().vals[0],
                            L::infinity().vals[0], L::quiet_NaN().vals[0],
                            L::is_signed,          L::has_infinity,
                            L::has_quiet_NaN,      L::has_denorm,
                            L::round_style,        L::digits,
                            L::digits10,           L::max_digits10,
                            L::min_exponent,       L::max_exponent,
                            L::min_exponent10,     L::max_exponent10};
  query.words[0] = uint64_t(limits[query.words[0]]);
}

// To save compile time, only SYCL's formats take pairs and every kind of integer.
template <class T>
DEVICE void answer_in(Query& query) {
  using Pair = basic_fp8<typename T::format_type, 2>;
  static_assert(sizeof(T) == 1 && sizeof(Pair) == 2 && alignof(Pair) == 2);
  static_assert(std::is_trivial_v<T> && std::is_trivial_v<Pair> && std::is_standard_layout_v<T>);
  if (query.verb == Verb::limits) return limit<T>(query);
  if constexpr (std::is_same_v<T, fp8_e4m3> || std::is_same_v<T, fp8_e5m2> ||
                std::is_same_v<T, fp8_e8m0>) {
    if (query.verb == Verb::encode_pair || query.verb == Verb::decode_pair) {
      if (query.type == 0) convert_pair<Pair, Half>(query);
      if (query.type == 1) convert_pair<Pair, Bfloat>(query);
      if (query.type == 2) convert_pair<Pair, float>(query);
      return;
    }
    if (query.type == 5) convert<T, std::uint64_t>(query);
    if (query.type == 6) convert<T, std::int32_t>(query);
    if (query.type == 7) convert<T, std::uint16_t>(query);
    if (query.type == 8) convert<T, std::int8_t>(query);
    if (query.type == 9) convert<T, bool>(query);
  }
  if (query.type == 0) convert<T, Half>(query);
  if (query.type == 1) convert<T, Bfloat>(query);
  if (query.type == 2) convert<T, float>(query);
  if (query.type == 3) convert<T, double>(query);
  if (query.type == 4) convert<T, std::int64_t>(query);
}

template <class... Types>
DEVICE void answer_among(Query& query) {
  int index = 0;
  ((query.format == index++ ? answer_in<Types>(query) : void()), ...);
}

// A longer question fills the `words` of nine queries, of which the last eight are `continued`.
struct Row {
  std::uint8_t bytes[128];
  float tensor_scale;
  std::uint32_t unused[3];

  template <class T>
  FP8KIT_DEVICE void get(T& value) const {
    __builtin_memcpy(static_cast<void*>(&value), bytes, sizeof value);
  }
  template <class T>
  FP8KIT_DEVICE void put(const T& value) {
    __builtin_memcpy(bytes, &value, sizeof value);
  }
};

template <class T, class Number>
DEVICE void convert_row(Query& query, Row& row) {
  static_assert(std::is_trivial_v<T> && std::is_standard_layout_v<T>);
  if (query.verb == Verb::encode_row) {
    Number numbers[T::size];
    row.get(numbers);
    row.put(encode<T>(query, numbers));
  } else {
    T values;
    row.get(values);
    row.put(static_cast<std::array<Number, T::size>>(values));
  }
}

// `form` is the scale's rule.
template <class T, class Number, class Mode>
DEVICE void quantize(Query& query, Row& row, Mode mode) {
  Number numbers[T::size];
  row.get(numbers);
  if constexpr (T::size == 16)
    row.put(quantize_nvfp4(numbers, row.tensor_scale, mode));
  else
    row.put(quantize_mx<T>(numbers, query.form ? scale_rule::floor : scale_rule::ceil, mode));
}

template <class T, class Number>
DEVICE void dequantize(Row& row) {
  Number numbers[T::size];
  std::conditional_t<T::size == 16, nvfp4_block, mx_block<T>> block;
  row.get(block);
  if constexpr (T::size == 16)
    dequantize_nvfp4(block, row.tensor_scale, numbers);
  else
    dequantize_mx(block, numbers);
  row.put(numbers);
}

template <class T, class Number>
DEVICE void convert_block(Query& query, Row& row) {
  if (query.verb == Verb::dequantize) return dequantize<T, Number>(row);
  if constexpr (std::is_same_v<typename T::format_type, fp4_e2m1::format_type> &&
                std::is_same_v<Number, float>) {
    if (query.mode == by_offset)
      return quantize<T, Number>(query, row, stochastic_at(query.seed, query.offset));
    if (query.mode != 0) return quantize<T, Number>(query, row, rounding_of(query));
  }
  quantize<T, Number>(query, row, rounding::to_even);
}

// A type of 32 elements stands for an MX block, and one of 16 for NVFP4. To save compile time, only
// FP4 blocks take every rounding, and only NVFP4 and types of two elements take 16-bit floats.
template <class T>
DEVICE void answer_row_in(Query& query, Row& row) {
  if constexpr (T::size < 16) {
    if (query.type == 2) convert_row<T, float>(query, row);
  } else {
    if (query.type == 2) convert_block<T, float>(query, row);
  }
  if constexpr (T::size == 2) {
    if (query.type == 0) convert_row<T, Half>(query, row);
    if (query.type == 1) convert_row<T, Bfloat>(query, row);
  }
  if constexpr (T::size == 16) {
    if (query.type == 0) convert_block<T, Half>(query, row);
    if (query.type == 1) convert_block<T, Bfloat>(query, row);
  }
}

template <class... Types>
DEVICE void answer_row_among(Query* queries) {
  uint64_t words[sizeof(Row) / 8];
  for (std::size_t at = 0; at < sizeof(Row) / 8; ++at) words[at] = queries[at / 2].words[at % 2];
  Row row;
  __builtin_memcpy(&row, words, sizeof row);
  int index = 0;
  if (queries->verb == Verb::tensor_scale)
    row.put(nvfp4_tensor_scale(row.tensor_scale));
  else
    ((queries->format == index++ ? answer_row_in<Types>(*queries, row) : void()), ...);
  __builtin_memcpy(words, &row, sizeof row);
  for (std::size_t at = 0; at < sizeof(Row) / 8; ++at) queries[at / 2].words[at % 2] = words[at];
}

DEVICE void answer(Query& query) {
  if (query.verb < Verb::encode_row)
    answer_among<FORMATS>(query);
  else if (query.verb != Verb::continued)
    answer_row_among<ROWS>(&query);
}

// Each batch on standard input is a count and that many queries.
template <class Run>
void serve(Run run) {
  for (uint64_t count; std::fread(&count, sizeof count, 1, stdin);) {
    std::vector<Query> queries(count);
    queries.resize(std::fread(queries.data(), sizeof(Query), count, stdin));
    run(queries);
    std::fwrite(queries.data(), sizeof(Query), queries.size(), stdout);
    std::fflush(stdout);
  }
}
