#include "pool.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "system.hpp"

namespace fp8kit::core {
namespace {

struct Job {
  const std::function<void(std::int64_t)>& task;
  const std::int64_t count;
  const int threads;
  std::atomic<std::int64_t> next{0};
  std::atomic<int> seated{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void work() noexcept {
    // Consecutive tickets lie far apart, or two threads would both clear the same fresh huge page.
    const std::int64_t share = (count + threads - 1) / threads;
    try {
      for (std::int64_t ticket; !failed && (ticket = next++) < share * threads;) {
        const std::int64_t number = ticket % threads * share + ticket / threads;
        if (number < count) task(number);
        Watch::poll();
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

class Pool {
 public:
  void run(Job& job) {
    if (taken_.exchange(true)) return job.work();
    grow(job.threads - 1);
    std::unique_lock<std::mutex> lock(state_);
    job_ = &job;
    seats_ = job.threads - 1;
    lock.unlock();
    for (int helper = 1; helper < job.threads; ++helper) seat_opened_.notify_one();
    job.work();
    lock.lock();
    seats_ = 0;  // a worker that has not woken yet is not waited for
    all_left_.wait(lock, [&] { return working_ == 0; });
    taken_ = false;
  }

 private:
  void grow(int size) noexcept {
    try {
      for (; size_ < size; ++size_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      // The system refused another thread, so those that exist share the work.
    }
  }

  void serve() {
    std::unique_lock<std::mutex> lock(state_);
    while (true) {
      seat_opened_.wait(lock, [&] { return seats_ > 0; });
      --seats_;
      ++working_;
      Job* const job = job_;
      lock.unlock();
      job->work();
      lock.lock();
      if (--working_ == 0) all_left_.notify_one();
    }
  }

  std::atomic<bool> taken_{false};  // not a lock, as a signal's handler may call the core again
  std::mutex state_;
  std::condition_variable seat_opened_, all_left_;
  Job* job_ = nullptr;
  int size_ = 0, seats_ = 0, working_ = 0;
};

// Never destroyed: its threads wait on it until the process ends. A forked child has none of those
// threads and may have inherited held locks, so it starts again with a new pool.
Pool* pool = [] {
  after_fork([] { pool = new Pool; });
  return new Pool;
}();

using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
thread_local int team_size = 0;
thread_local Watch* watch = nullptr;

Parallel openmp() {
  static const auto found = reinterpret_cast<Parallel>(find_function("GOMP_parallel"));
  return found;
}

void serve_in_team(void* data) {
  Job& job = *static_cast<Job*>(data);
  if (job.seated++ < job.threads) job.work();
}

}  // namespace

Watch::Watch(std::function<void()> check) : check_(std::move(check)), outer_(watch) {
  watch = this;
}

Watch::~Watch() { watch = outer_; }

void Watch::poll() {
  if (!watch) return;
  const auto now = std::chrono::steady_clock::now();
  if (now - watch->last_ < std::chrono::milliseconds(100)) return;
  watch->last_ = now;
  watch->check_();
}

void borrow_team(int size) { team_size = size; }

bool has_team() { return team_size > 1 && openmp(); }

void run_tasks(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task) {
  if (team_size) threads = std::min(threads, team_size);
  Job job{task, count, int(std::clamp<std::int64_t>(count, 1, threads))};
  if (job.threads == 1) {
    job.work();
  } else if (has_team()) {
    openmp()(serve_in_team, &job, team_size, 0);  // a smaller team would end the spare threads
  } else {
    pool->run(job);
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace fp8kit::core
