// The matrix is taken in bands of rows, and each is used twice while it is in cache.
#include "both_ways.hpp"

#include <mutex>
#include <numeric>

#include "environment.hpp"
#include "pool.hpp"
#include "run.hpp"
#include "worker.hpp"

namespace fp8kit::core {
namespace {

constexpr Count band_size = 32 << 10;  // elements

Count blocks_across(const Request& request) {
  return divide_up(request.shape[1], request.block[1]);
}
bool has_tall_blocks(const Request& request) { return request.block[0] >= request.shape[0]; }

// A request for some rows, which are whole blocks or lie inside one.
Request band_of(Request request, Verb verb, Span rows) {
  request.settings.verb = verb;
  request.source += rows.start * request.strides[0];
  request.target += rows.start * request.shape[1];
  request.scales +=
      rows.start / request.block[0] * blocks_across(request) * request.settings.scale.size();
  request.offset += rows.start * request.shape[1];
  request.shape[0] = rows.size;
  return request;
}

template <class Work>
unsigned for_each_band(const Request& request, Count unit, int threads, Work work) {
  const Count rows = request.shape[0], least = has_team() ? band_size : 4 * band_size;
  const Count height = round_up(divide_up(least, request.shape[1]), unit);
  std::atomic<unsigned> findings{0};
  run_tasks(divide_up(rows, height), threads, [&](Count band) {
    findings |= work(Span{band * height, std::min(height, rows - band * height)});
  });
  return findings;
}

// The largest magnitudes of blocks that are as tall as the matrix, found a band at a time.
class Maxima {
 public:
  Maxima(const Request& request, const Kernels& kernels) : request_(request), kernels_(kernels) {}

  unsigned raise(Span rows) {
    Scratch<std::uint32_t> memory;
    std::uint32_t* const found = memory.reserve(count_);
    Request band = band_of(request_, Verb::measure, rows);
    band.scales = reinterpret_cast<char*>(found);
    const unsigned findings = run(band, kernels_, 1);
    const std::lock_guard<std::mutex> lock(mutex_);
    for (Count at = 0; at < count_; ++at) bits[at] = std::max(bits[at], found[at]);
    return findings;
  }

  void choose_scales() const {
    const DefaultFloatingPoint environment;
    kernels_.choose_scales(scaling_of(request_.settings), bits, count_, request_.scales);
  }

 private:
  const Request& request_;
  const Kernels& kernels_;
  const Count count_ = blocks_across(request_);
  std::mutex mutex_;
  Scratch<std::uint32_t> memory_;

 public:
  std::uint32_t* const bits = memory_.zeroed(count_);
};

unsigned apply_scales(Request request, const Kernels& kernels, int threads) {
  request.settings.verb = Verb::quantize_scaled;
  return run(request, kernels, threads);
}

unsigned quantize_delayed(const Request& request, const BothWays& ways, const Kernels& kernels,
                          int threads) {
  Maxima own(request, kernels), earlier(request, kernels);
  std::memcpy(earlier.bits, ways.peak, 4);
  const bool has_peak = *earlier.bits - 1 < Float32::infinity;
  if (has_peak) earlier.choose_scales();
  unsigned findings = for_each_band(request, 1, threads, [&](Span rows) {
    const unsigned measured = own.raise(rows);
    return has_peak ? measured | run(band_of(request, Verb::quantize_scaled, rows), kernels, 1)
                    : measured;
  });
  std::memcpy(ways.amax, own.bits, 4);
  if (has_peak && *own.bits < Float32::infinity) return findings;
  // Inf or NaN gives a NaN scale, since the format may have neither.
  own.choose_scales();
  return (findings & ~found_nan) | apply_scales(request, kernels, threads);
}

}  // namespace

unsigned quantize_both(const BothWays& ways, const Kernels& kernels, int threads) {
  const Request &rows = ways.rows, &columns = ways.columns;
  const Request& either = rows.target ? rows : columns;
  if (ways.peak) return quantize_delayed(either, ways, kernels, threads);
  if (!rows.target || !columns.target) return run(either, kernels, threads);
  if (has_tall_blocks(rows)) return run(rows, kernels, threads) | run(columns, kernels, threads);

  const auto quantize = [&](const Request& request, Span band) {
    return run(band_of(request, Verb::quantize, band), kernels, 1);
  };
  if (!has_tall_blocks(columns))
    return for_each_band(rows, std::lcm(rows.block[0], columns.block[0]), threads,
                         [&](Span band) { return quantize(rows, band) | quantize(columns, band); });
  // A scale for a whole column is known only after the last band.
  Maxima maxima(columns, kernels);
  const unsigned findings = for_each_band(rows, rows.block[0], threads, [&](Span band) {
    return quantize(rows, band) | maxima.raise(band);
  });
  maxima.choose_scales();
  return findings | apply_scales(columns, kernels, threads);
}

}  // namespace fp8kit::core
