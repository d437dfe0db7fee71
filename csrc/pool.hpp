// A small pool of threads, started on first use and again after a fork.
#pragma once

#include <cstdint>
#include <functional>

namespace fp8kit::core {

// Calls `task` once for each number below `count`, on up to `threads` threads, the caller's among
// them. While one caller has the pool, others work alone. A task's exception reaches the caller.
void run_tasks(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task);

}  // namespace fp8kit::core
