#include "run.hpp"

#include <algorithm>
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

struct Runner {
  const Request& request;
  const Kernels& kernels;
  const int threads;
  const Grid grid{request};
  const Count least_task = has_team() ? long_run : waking_task;

  template <class Step>
  unsigned for_each_tile(const Tiling& tiling, Step step) const {
    const Count tasks = std::clamp<Count>(grid.size / least_task, 1, most_tasks);
    const Count share = divide_up(tiling.count(), threads == 1 ? 1 : tasks);
    std::atomic<unsigned> findings{0};
    run_tasks(divide_up(tiling.count(), share), threads, [&](Count task) {
      const DefaultFloatingPoint environment;
      Worker worker(request, grid, kernels);
      Box tile;
      for (Count at = task * share; at < std::min((task + 1) * share, tiling.count()); ++at) {
        tiling.find(at, tile);
        step(worker, tile);
      }
      findings |= worker.findings();
    });
    return findings;
  }

  unsigned convert() const {
    const bool stochastic = request.settings.cast.rounding == Rounding::stochastic;
    return for_each_tile(Tiling(grid, stochastic ? 2 * cached_run : long_run, false),
                         std::mem_fn(&Worker::convert));
  }

  unsigned apply_scales() const {
    return for_each_tile(Tiling(grid, long_run, false), std::mem_fn(&Worker::apply_scales));
  }

  unsigned quantize() const {
    const Tiling fused(grid, least_task, true);
    if (fused.tile_size() <= largest_fused_tile)
      return for_each_tile(fused, std::mem_fn(&Worker::quantize));

    // Blocks too large for the cache are read twice, and each pass is shared between threads.
    std::vector<std::atomic<std::uint32_t>> shared(grid.block_count);
    const unsigned findings = for_each_tile(
        Tiling(grid, long_run, false),
        [&](Worker& worker, const Box& tile) { worker.measure(tile, shared.data()); });
    Scratch<std::uint32_t> scratch;
    std::uint32_t* const amax = scratch.reserve(grid.block_count);
    std::copy(shared.begin(), shared.end(), amax);
    const DefaultFloatingPoint environment;
    kernels.choose_scales(scaling_of(request.settings), amax, grid.block_count, request.scales);
    return findings | apply_scales();
  }
};

}  // namespace

unsigned run(const Request& request, const Kernels& kernels, int threads) {
  const Runner runner{request, kernels, threads};
  switch (request.settings.verb) {
    case Verb::quantize: return runner.quantize();
    case Verb::quantize_scaled:
    case Verb::dequantize: return runner.apply_scales();
    default: return runner.convert();
  }
}

}  // namespace fp8kit::core
