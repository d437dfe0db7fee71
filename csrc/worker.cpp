#include "worker.hpp"

#include <algorithm>
#include <fp8kit/detail/decode.hpp>
#include <utility>

namespace fp8kit::core {

using detail::Float32;

Scaling scaling_of(const Settings& settings) {
  const Format& format = settings.cast.format;
  const std::uint32_t max = decode_float32(format.max_code(), format);
  return {settings.scale, settings.scale_rule, max, Float32::implicit_bit};
}

Worker::Worker(const Request& request, const Grid& grid, const Kernels& kernels)
    : request_(request),
      settings_(request.settings),
      grid_(grid),
      kernels_(kernels),
      scaling_(scaling_of(settings_)),
      reader_(request, grid, kernels),
      prefetch_(cached_run * size_of(reader_.type())) {}

void Worker::convert(const Box& tile) {
  findings_ |= reader_.read(tile);
  const int last = grid_.last;
  // Rows that follow one another on both sides are one run.
  Count step[max_rank], count = tile.size[last];
  bool joined = reader_.is_packed();
  for (int axis = last - 1; axis >= 0; --axis) {
    joined = joined && tile.size[axis + 1] == grid_.shape[axis + 1];
    step[axis] = joined ? tile.size[axis] : 1;
    count *= step[axis];
  }
  for_each_row(tile, last, step, [&](const Count* index) {
    convert_run(reader_.at(index), grid_.element_at(index), count);
  });
}

void Worker::convert_run(const char* source, Count position, Count count) {
  const Format& format = settings_.cast.format;
  char* const target = request_.target + position * size_of(settings_.target);
  if (settings_.verb == Verb::encode) {
    encode(source, nullptr, position, count, target);
  } else if (settings_.verb == Verb::round) {
    round(source, position, count, target);
  } else if (settings_.verb == Verb::decode) {
    findings_ |= kernels_.decode(
        format, {source, nullptr, target, settings_.target, count, settings_.streamed});
  } else {
    round_scales(source, count, target);
  }
}

void Worker::round(const char* source, Count position, Count count, char* target) {
  const Cast& cast = settings_.cast;
  const Type type = reader_.type();
  const char* random = random_bits(position, count);
  // Codes of one byte have faster ways than this one.
  if (cast.format.code_size() > 1 && type == settings_.target) {
    const Count done =
        kernels_.round_in_range(cast, {source, type, nullptr, random, target, count, prefetch_});
    source += done * size_of(type), target += done * size_of(type), count -= done;
    if (random) random += done * 2;
  }
  if (!count) return;
  char* const codes = codes_.reserve(count * cast.format.code_size());
  findings_ |= kernels_.encode(cast, {source, type, nullptr, random, codes, count, prefetch_});
  kernels_.decode(cast.format, {codes, nullptr, target, settings_.target, count});
}

void Worker::encode(const char* source, const float* divisors, Count position, Count count,
                    char* codes) {
  const char* const random = random_bits(position, count);
  findings_ |= kernels_.encode(settings_.cast,
                               {source, reader_.type(), divisors, random, codes, count, prefetch_});
}

// Those of a run, or null if the rounding needs none.
const char* Worker::random_bits(Count position, Count count) {
  if (request_.companion) return request_.companion + position * 2;
  if (settings_.cast.rounding != Rounding::stochastic) return nullptr;
  // Split this way, offset + position cannot wrap.
  const Count start = request_.offset % 8 + position, skipped = start % 8;
  const Count counters = divide_up(skipped + count, 8);
  char* const generated = random_.reserve((counters + scratch_margin) * 16);
  kernels_.generate(request_.seed, request_.offset / 8 + start / 8, counters, generated);
  return generated + skipped * 2;
}

// A given scale is rounded as the maximum of a block would be, in a format whose max is 1.
void Worker::round_scales(const char* source, Count count, char* scales) {
  std::uint32_t* const values = amax_.reserve(count);
  std::memcpy(values, source, count * 4);
  for (Count at = 0; at < count; ++at)
    if (values[at] == 0 || values[at] >= Float32::infinity) findings_ |= found_bad_scale;
  kernels_.choose_scales({settings_.scale, ScaleRule::ceil, 127 << 23, 0}, values, count, scales);
}

void Worker::apply_scales(const Box& tile) {
  if (!(settings_.packed && settings_.verb == Verb::dequantize)) findings_ |= reader_.read(tile);
  scale_rows(tile);
}

// Calls `visit(index, at, position, scales, count)` for runs that start `at` elements into a row.
template <class Visit>
void Worker::for_each_scaled_run(const Box& box, Visit visit) {
  const int last = grid_.last;
  const Count width = grid_.block[last];
  for_each_row(box, last, nullptr, [&](const Count* index) {
    const Count first_block = grid_.block_at(index), first_phase = index[last] % width;
    const Count first_position = grid_.element_at(index);
    for (Count at = 0; at < box.size[last]; at += cached_run) {
      const Count count = std::min(cached_run, box.size[last] - at), along = first_phase + at;
      const float* const scales = spread(first_block + along / width, along % width, count);
      visit(index, at, first_position + at, scales, count);
    }
  });
}

void Worker::scale_rows(const Box& box) {
  for_each_scaled_run(
      box, [&](const Count* index, Count at, Count position, const float* scales, Count count) {
        if (settings_.verb != Verb::dequantize)
          encode_scaled(reader_.at(index) + at * size_of(reader_.type()), scales, position, count);
        else if (settings_.packed)
          decode_scaled(unpacked(request_.source, position, count), scales, position, count);
        else
          decode_scaled(reader_.at(index) + at, scales, position, count);
      });
}

Squares Worker::compare(const Box& tile) {
  Squares sums{};
  const Type type = reader_.type();
  float* const values = values_.reserve(cached_run);
  for_each_scaled_run(tile, [&](const Count* index, Count at, Count position, const float* scales,
                                Count count) {
    const char* const codes =
        settings_.packed ? unpacked(request_.target, position, count) : request_.target + position;
    const char* const source = reader_.at(index) + at * size_of(type);
    sums += kernels_.squares(settings_.cast.format, {source, type, codes, scales, values, count});
  });
  return sums;
}

const char* Worker::unpacked(const char* bytes, Count position, Count count) {
  char* const codes = codes_.reserve(count);
  kernels_.unpack(bytes + position / 2, count, codes);
  return codes;
}

void Worker::encode_scaled(const char* source, const float* scales, Count position, Count count) {
  char* const codes = settings_.packed ? codes_.reserve(count) : request_.target + position;
  encode(source, scales, position, count, codes);
  if (settings_.packed) kernels_.pack(codes, count, request_.target + position / 2);
}

void Worker::decode_scaled(const char* source, const float* scales, Count position, Count count) {
  char* const target = request_.target + position * size_of(settings_.target);
  findings_ |= kernels_.decode(
      settings_.cast.format, {source, scales, target, settings_.target, count, settings_.streamed});
}

// The scale of each element of a run. It is kept for the next run, which often has the same blocks.
const float* Worker::spread(Count block, Count phase, Count count) {
  const Count width = grid_.block[grid_.last];
  if (phase + count <= width) phase = 0;
  float* const each = each_scale_.reserve(std::min(cached_run, grid_.size));
  if (block != spread_.block || phase != spread_.phase || count > spread_.count) {
    kernels_.spread(scale_at(block), settings_.scale, phase, width, count, each);
    spread_ = {block, phase, count};
  }
  return each;
}

void Worker::quantize(const Box& tile) {
  findings_ |= reader_.read(tile);
  const int last = grid_.last;
  for_each_row(tile, last, grid_.block, [&](const Count* corner) {
    Box band;
    Count rows = 1;
    for (int axis = 0; axis < last; ++axis) {
      band.start[axis] = corner[axis];
      band.size[axis] = std::min(grid_.block[axis], grid_.shape[axis] - corner[axis]);
      rows *= band.size[axis];
    }
    const Count width = grid_.block[last], end = corner[last] + tile.size[last];
    band.start[last] = corner[last];
    if (rows == 1) band.start[last] += quantize_run(corner, tile.size[last]);
    const Count piece = rows == 1 ? divide_up(cached_run, width) * width : tile.size[last];
    prefetch_ = piece * size_of(reader_.type());
    for (; band.start[last] < end; band.start[last] += piece) {
      band.size[last] = std::min(piece, end - band.start[last]);
      quantize_band(band);
    }
  });
}

// The kernel for blocks along one run. Returns how many elements it took.
Count Worker::quantize_run(const Count* corner, Count count) {
  const Count position = grid_.element_at(corner), width = grid_.block[grid_.last];
  char* const codes = settings_.packed ? codes_.reserve(count) : request_.target + position;
  char* const scales = scale_at(grid_.block_at(corner));
  const Count done = kernels_.quantize(
      settings_.cast, scaling_, {reader_.at(corner), reader_.type(), width, codes, scales, count});
  if (settings_.packed) kernels_.pack(codes, done, request_.target + position / 2);
  return done;
}

// Measures, scales and encodes a band: one row of blocks.
void Worker::quantize_band(const Box& band) {
  const int last = grid_.last;
  const Count length = band.size[last], blocks = divide_up(length, grid_.block[last]);
  std::uint32_t* const amax = amax_.zeroed(blocks);
  for_each_row(band, last, nullptr, [&](const Count* index) {
    kernels_.measure(reader_.at(index), reader_.type(), length, grid_.block[last], amax);
  });
  kernels_.choose_scales(scaling_, amax, blocks, scale_at(grid_.block_at(band.start)));
  scale_rows(band);
}

void Worker::measure(const Box& tile, std::atomic<std::uint32_t>* amax) {
  findings_ |= reader_.read(tile);
  const int last = grid_.last;
  const Count length = tile.size[last], width = grid_.block[last];
  // A row may begin with the end of a block.
  const Count head = std::min(length, width - tile.start[last] % width);
  const Count blocks = 1 + divide_up(length - head, width);
  std::uint32_t* const found = amax_.zeroed(blocks);
  Count first = grid_.block_at(tile.start);
  // Rows with the same blocks are measured together, since the shared maxima are slow to raise.
  const auto share = [&] {
    for (Count at = 0; at < blocks; ++at) {
      const std::uint32_t own = std::exchange(found[at], 0);
      std::uint32_t known = amax[first + at].load(std::memory_order_relaxed);
      while (known < own && !amax[first + at].compare_exchange_weak(known, own)) {
      }
    }
  };
  for_each_row(tile, last, nullptr, [&](const Count* index) {
    if (const Count block = grid_.block_at(index); block != first) {
      share();
      first = block;
    }
    const char* const source = reader_.at(index);
    const Type type = reader_.type();
    kernels_.measure(source, type, head, head, found);
    kernels_.measure(source + head * size_of(type), type, length - head, width, found + 1);
  });
  share();
}

}  // namespace fp8kit::core
