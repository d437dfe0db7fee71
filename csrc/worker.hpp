// Applies kernels to one tile at a time, on one thread.
#pragma once

#include <atomic>

#include "reader.hpp"

namespace fp8kit::core {

// A run this long stays in the first-level cache together with its scratch.
constexpr Count cached_run = 2048;

// Turns block maxima into the scales that a quantizing request asks for.
Scaling scaling_of(const Settings& settings);

class Worker {
 public:
  Worker(const Request& request, const Grid& grid, const Kernels& kernels);

  // The `Found` bits of the tiles so far.
  unsigned findings() const { return findings_; }

  // Carries out a verb that applies no scales.
  void convert(const Box& tile);
  // Quantizes or dequantizes with scales that are already known.
  void apply_scales(const Box& tile);
  // Finds the scales and applies them while the tile is in cache. It must hold whole blocks.
  void quantize(const Box& tile);
  // Raises the maxima, shared between threads, of the blocks that the tile touches.
  void measure(const Box& tile, std::atomic<std::uint32_t>* amax);
  // The error of the tile that has just been quantized.
  Squares compare(const Box& tile);

 private:
  void convert_run(const char* source, Count position, Count count);
  void quantize_band(const Box& band);
  template <class Visit>
  void for_each_scaled_run(const Box& box, Visit visit);
  void scale_rows(const Box& box);
  void round(const char* source, Count position, Count count, char* target);
  const char* random_bits(Count position, Count count);
  void encode(const char* source, const float* divisors, Count position, Count count, char* codes);
  void encode_scaled(const char* source, const float* scales, Count position, Count count);
  void decode_scaled(const char* source, const float* scales, Count position, Count count);
  Count quantize_run(const Count* corner, Count count);
  void round_scales(const char* source, Count count, char* scales);
  const char* unpacked(const char* bytes, Count position, Count count);
  const float* spread(Count block, Count phase, Count count);
  char* scale_at(Count block) const { return request_.scales + block * settings_.scale.size(); }

  const Request& request_;
  const Settings& settings_;
  const Grid& grid_;
  const Kernels& kernels_;
  const Scaling scaling_;
  Reader reader_;
  unsigned findings_ = 0;
  Count prefetch_;
  Scratch<char> codes_, random_;
  Scratch<std::uint32_t> amax_;
  Scratch<float> each_scale_, values_;
  struct {
    Count block = -1, phase = 0, count = 0;
  } spread_;  // what `each_scale_` holds
};

}  // namespace fp8kit::core
