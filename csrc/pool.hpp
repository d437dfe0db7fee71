// A small pool of threads, started on first use and again after a fork.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace fp8kit::core {

// Calls `task` once for each number below `count`, on up to `threads` threads, the caller's among
// them. While one caller has the pool, others work alone. A task's exception reaches the caller.
void run_tasks(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task);

// While it lives, this thread calls `check` about ten times a second, between its tasks. If that
// throws, no more tasks start.
class Watch {
 public:
  explicit Watch(std::function<void()> check);
  ~Watch();
  Watch(const Watch&) = delete;

  static void poll();

 private:
  const std::function<void()> check_;
  Watch* const outer_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

// Until it is called with 0, this thread's tasks run on the host's OpenMP team of this size, where
// the process has GNU's interface to one. Between two BLAS calls that team spins, on the cores that
// the pool would need. Only for callers that use the team anyway: it hangs in a forked child.
// With or without such an interface, tasks then get no more threads than that size.
void borrow_team(int size);

// Whether an OpenMP team is borrowed. Its threads are awake, so small tasks are worth sharing.
bool has_team();

}  // namespace fp8kit::core
