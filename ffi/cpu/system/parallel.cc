#include "cpu/system/parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

#include "cpu/system/machine.h"

namespace jax_gemm::cpu {
namespace {

// Sleeping and waking again costs about this much, so a shorter wait is spent spinning.
constexpr std::chrono::microseconds kSpinTime{200};

// Each wake is a system call, so the workers share them out as a tree.
constexpr int kFanOut = 4;

// Shared with the helpers, which may start long after ParallelFor has returned. Such a helper finds
// no task, and so never touches `run_` or `wake_`.
class Job : public std::enable_shared_from_this<Job> {
 public:
  Job(int64_t helpers, int64_t tasks, const std::function<void(int64_t)>& run,
      const ThreadPool::Wake& wake)
      : tasks_(tasks), unfinished_(tasks), asleep_(helpers), run_(&run), wake_(&wake) {}

  void Work() {
    const FlushSubnormals flush;
    for (int64_t task = next_++; task < tasks_; task = next_++) {
      try {
        for (int i = 0; i < kFanOut && asleep_ > 0; ++i) {
          if (--asleep_ < 0) break;
          (*wake_)([job = shared_from_this()] { job->Work(); });
        }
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
  std::atomic<int64_t> asleep_;
  const std::function<void(int64_t)>* run_;
  const ThreadPool::Wake* wake_;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

void ThreadPool::ParallelFor(int64_t workers, int64_t tasks,
                             const std::function<void(int64_t)>& run) const {
  if (workers <= 1) {
    const FlushSubnormals flush;
    for (int64_t task = 0; task < tasks; ++task) run(task);
    return;
  }
  const auto job = std::make_shared<Job>(workers - 1, tasks, run, wake_);
  job->Work();
  job->Wait();
}

}  // namespace jax_gemm::cpu
