#include "cpu/parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

#include "cpu/machine.h"

namespace jax_gemm::cpu {
namespace {

// Sleeping and waking again costs about this much, so a shorter wait is spent spinning.
constexpr std::chrono::microseconds kSpinTime{200};

// Shared with the helpers, which may start long after ParallelFor has returned. Such a helper finds
// no task, and so never touches `run_`.
class Job {
 public:
  Job(int64_t tasks, const std::function<void(int64_t)>& run)
      : tasks_(tasks), unfinished_(tasks), run_(&run) {}

  void Work() {
    const FlushSubnormals flush;
    for (int64_t task = next_++; task < tasks_; task = next_++) {
      try {
        (*run_)(task);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        error_ = std::current_exception();
      }
      if (--unfinished_ == 0) {
        const std::scoped_lock lock(mutex_);
        finished_.notify_one();
      }
    }
  }

  void Wait() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (unfinished_ > 0 && std::chrono::steady_clock::now() < deadline) Relax();
    if (unfinished_ > 0) {
      std::unique_lock lock(mutex_);
      finished_.wait(lock, [this] { return unfinished_ == 0; });
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t tasks_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> unfinished_;
  const std::function<void(int64_t)>* run_;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

void ParallelFor(const ThreadPool& pool, int64_t workers, int64_t tasks,
                 const std::function<void(int64_t)>& run) {
  if (workers <= 1) {
    const FlushSubnormals flush;
    for (int64_t task = 0; task < tasks; ++task) run(task);
    return;
  }
  const auto job = std::make_shared<Job>(tasks, run);
  for (int64_t worker = 1; worker < workers; ++worker) {
    pool.schedule([job] { job->Work(); });
  }
  job->Work();
  job->Wait();
}

}  // namespace jax_gemm::cpu
