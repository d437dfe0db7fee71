#include "run.hpp"

#include <algorithm>
#include <fp8kit/detail/decode.hpp>
#include <vector>

#include "environment.hpp"
#include "pool.hpp"
#include "worker.hpp"

namespace fp8kit::core {
namespace {

// Tile sizes in elements: for runs that need no scratch, and the most that cache holds for a
// second pass.
constexpr Count long_run = 32 << 10;
constexpr Count largest_fused_tile = 512 << 10;
// Waking a thread takes about as long as this many elements do.
constexpr Count waking_task = 128 << 10;
constexpr Count most_tasks = 256;
constexpr Count longest_task = 64 << 20;  // on one thread, which looks for Ctrl-C between tasks

struct Runner {
  const Request& request;
  const Kernels& kernels;
  const int threads;
  const Grid grid{request};
  const Count least_task = has_team() ? long_run : waking_task;

  // With `compares`, the step makes codes, whose errors go to the request's squares if it has any.
  template <class Step>
  unsigned for_each_tile(const Tiling& tiling, Step step, bool compares = false) const {
    const Count tasks = threads == 1 ? divide_up(grid.size, longest_task)
                                     : std::clamp<Count>(grid.size / least_task, 1, most_tasks);
    const Count share = divide_up(tiling.count(), tasks);
    // They are added in the tiles' order, so that the sums do not depend on the threads.
    std::vector<Squares> squares(compares && request.squares ? tiling.count() : 0);
    std::atomic<unsigned> findings{0};
    run_tasks(divide_up(tiling.count(), share), threads, [&](Count task) {
      const DefaultFloatingPoint environment;
      Worker worker(request, grid, kernels);
      Box tile;
      for (Count at = task * share; at < std::min((task + 1) * share, tiling.count()); ++at) {
        tiling.find(at, tile);
        step(worker, tile);
        if (!squares.empty()) squares[at] = worker.compare(tile);
      }
      findings |= worker.findings();
    });
    for (const Squares& each : squares) *request.squares += each;
    return findings;
  }

  unsigned convert() const {
    const bool stochastic = request.settings.cast.rounding == Rounding::stochastic;
    return for_each_tile(Tiling(grid, stochastic ? 2 * cached_run : long_run, false),
                         std::mem_fn(&Worker::convert));
  }

  unsigned apply_scales() const {
    return for_each_tile(Tiling(grid, long_run, false), std::mem_fn(&Worker::apply_scales),
                         request.settings.verb != Verb::dequantize);
  }

  unsigned measure(void* amax) const {
    std::vector<std::atomic<std::uint32_t>> shared(grid.block_count);
    const unsigned findings = for_each_tile(
        Tiling(grid, long_run, false),
        [&](Worker& worker, const Box& tile) { worker.measure(tile, shared.data()); });
    for (Count at = 0; at < grid.block_count; ++at) {
      const std::uint32_t bits = shared[at];
      std::memcpy(static_cast<char*>(amax) + 4 * at, &bits, 4);
    }
    return findings;
  }

  unsigned search() const {
    const Settings& settings = request.settings;
    const Count blocks = request.shape[0], length = request.shape[1];
    const Count share = divide_up(long_run / 4, length), size = settings.scale.size();
    const auto* const weights = reinterpret_cast<const float*>(request.companion);
    run_tasks(divide_up(blocks, share), threads, [&](Count task) {
      const DefaultFloatingPoint environment;
      const Count first = task * share, count = std::min(share, blocks - first);
      const auto row = [&](Count block) {
        return request.source + block * length * size_of(settings.source);
      };
      Scratch<std::uint32_t> scratch;
      std::uint32_t* const amax = scratch.zeroed(count);
      kernels.measure(row(first), settings.source, count * length, length, amax);
      kernels.choose_scales(scaling_of(settings), amax, count, request.scales + first * size);
      Scratch<bool> flags;
      bool* const settled = flags.reserve(count);
      if (!weights)
        kernels.screen_scales(
            settings.cast.format, settings.scale,
            {row(first), settings.source, nullptr, length, request.scales + first * size}, count,
            settled);
      for (Count block = first; block < first + count; ++block) {
        const std::uint32_t largest = amax[block - first];
        if (settled[block - first] || !largest || largest >= Float32::infinity) continue;
        const float* const own = weights ? weights + block * length % request.offset : nullptr;
        kernels.search(settings.cast.format, settings.scale,
                       {row(block), settings.source, own, length, request.scales + block * size});
      }
    });
    return 0;
  }

  unsigned quantize() const {
    const Tiling fused(grid, least_task, true);
    if (fused.tile_size() <= largest_fused_tile)
      return for_each_tile(fused, std::mem_fn(&Worker::quantize), true);

    // Blocks too large for the cache are read twice, and each pass is shared between threads.
    Scratch<std::uint32_t> scratch;
    std::uint32_t* const amax = scratch.reserve(grid.block_count);
    const unsigned findings = measure(amax);
    const DefaultFloatingPoint environment;
    kernels.choose_scales(scaling_of(request.settings), amax, grid.block_count, request.scales);
    return findings | apply_scales();
  }
};

// The same request with the shape and strides that its packed source would have, unpacked.
Request counting_codes(Request request) {
  request.shape[request.rank - 1] *= 2;
  for (Count axis = request.rank - 1, stride = 1; axis >= 0; stride *= request.shape[axis--])
    request.strides[axis] = stride;
  return request;
}

}  // namespace

unsigned run(const Request& request, const Kernels& kernels, int threads) {
  if (request.settings.packed && request.settings.verb == Verb::dequantize)
    return Runner{counting_codes(request), kernels, threads}.apply_scales();
  const Runner runner{request, kernels, threads};
  switch (request.settings.verb) {
    case Verb::quantize: return runner.quantize();
    case Verb::measure: return runner.measure(request.scales);
    case Verb::search: return runner.search();
    case Verb::quantize_scaled:
    case Verb::dequantize: return runner.apply_scales();
    default: return runner.convert();
  }
}

}  // namespace fp8kit::core
