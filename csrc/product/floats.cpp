#include "floats.hpp"

namespace fp8kit::core {
namespace {

// Lines that are gathered together, so that whole cache lines are read in either layout.
constexpr Count group_lines = 64;

}  // namespace

FloatStrips::Widener::Widener(const FloatStrips& shared, int side, Count matrix)
    : kernels_(shared.kernels_),
      type_(shared.product_.settings.types[side]),
      format_(shared.product_.settings.formats[side]),
      packed_(side && shared.product_.settings.packed),
      data_(shared.product_.origin(side, matrix).data),
      strides_(shared.product_.factors[side].strides + shared.product_.batch_rank),
      block_(shared.product_.factors[side].block[shared.product_.batch_rank + 1]),
      scales_(shared.product_, side, matrix, kernels_) {}

unsigned FloatStrips::Widener::widen(Span all_lines, Span k, float* strips) {
  const Count pitch = strip_stride * size_of(type_), count = k.size * strip_lines;
  const Span stored = packed_ ? Span{k.start / 2, k.size / 2} : k;
  unsigned findings = 0;
  for_each_piece(all_lines, group_lines, [&](Span lines) {
    char* from = type_ == Type::float32 ? reinterpret_cast<char*>(strips)
                                        : gathered_.reserve(group_lines / strip_lines * pitch);
    with_word(size_of(type_),
              [&](auto word) { gather<decltype(word)>(lines, stored, from, pitch); });
    return for_each_piece(lines, strip_lines, [&](Span strip) {
      if (type_ == Type::code) {
        findings |= dequantize(packed_ ? unpacked(from, stored.size) : from, strip, k, strips);
      } else if (type_ != Type::float32) {
        kernels_.spread(from, {type_, false, {}, 1}, 0, 1, count, strips);
      }
      from += pitch;
      strips += strip_stride;
      return true;
    });
  });
  return findings;
}

// Puts the stored elements in the order of strips, which lie `pitch` bytes apart.
template <class Word>
void FloatStrips::Widener::gather(Span lines, Span k, char* to, Count pitch) const {
  constexpr Count size = sizeof(Word), step = strip_lines * size;
  const Count across = strides_[0], along = strides_[1];
  const char* const from = data_ + lines.start * across + k.start * along;
  const Count whole = along == size || across == size ? lines.size / strip_lines : 0;
  if (along == size) {
    for (Count strip = 0; strip < whole; ++strip)
      kernels_.interleave_lines(from + strip * strip_lines * across, size, across, k.size,
                                to + strip * pitch);
  } else {
    for (Count at = 0; whole && at < k.size; ++at) {
      __builtin_prefetch(reinterpret_cast<void*>(std::uintptr_t(from) + (at + 16) * along));
      copy_words<char[step]>(from + at * along, step, whole, to + at * step, pitch);
    }
  }
  // The last line also fills the rest of its strip.
  for (Count line = whole * strip_lines; line < round_up(lines.size, strip_lines); ++line)
    copy_words<Word>(from + std::min(line, lines.size - 1) * across, along, k.size,
                     to + line / strip_lines * pitch + line % strip_lines * size, step);
}

// A strip of packed bytes as one of codes. Each byte holds two steps of K.
const char* FloatStrips::Widener::unpacked(const char* bytes, Count count) {
  static_assert(strip_lines == sizeof(std::uint64_t));
  constexpr std::uint64_t low = 0x0f0f0f0f0f0f0f0f;
  char* const codes = unpacked_.reserve(strip_stride);
  for (Count at = 0; at < count; ++at) {
    std::uint64_t word;
    std::memcpy(&word, bytes + at * 8, 8);
    const std::uint64_t both[2] = {word & low, word >> 4 & low};
    std::memcpy(codes + at * 16, both, 16);
  }
  return codes;
}

unsigned FloatStrips::Widener::dequantize(const char* codes, Span lines, Span k, float* strip) {
  const float* const scales = scales_.of(lines, k);
  const Count block = block_, phase = k.start % block;
  if (kernels_.widen_strip({format_, codes, scales, k.size, block, phase}, strip)) return 0;
  float* const factors = factors_.reserve(strip_stride);
  for (Count at = 0, step = 0, end = block - phase; at < k.size; ++step, end += block)
    for (; at < std::min(end, k.size); ++at)
      std::memcpy(factors + at * strip_lines, scales + step * strip_lines, strip_lines * 4);
  char* const target = reinterpret_cast<char*>(strip);
  return kernels_.decode(format_, {codes, factors, target, Type::float32, k.size * strip_lines});
}

}  // namespace fp8kit::core
