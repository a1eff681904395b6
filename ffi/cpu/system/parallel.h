// Runs independent tasks on a borrowed thread pool.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

namespace jax_gemm::cpu {

// What the other threads do after a loop. If they stay for a moment, a loop that follows need not
// wake them, but the pool's own work has to wait.
enum class Helpers : uint8_t { kLeave, kStay };

class ThreadPool {
 public:
  // Has another thread call its argument. Any thread may use it, until ParallelFor returns.
  using Wake = std::function<void(std::function<void()>)>;

  ThreadPool(int64_t threads, Wake wake) : threads_(threads), wake_(std::move(wake)) {}
  virtual ~ThreadPool() = default;

  int64_t threads() const { return threads_; }

  // Whether an earlier loop has left a helper that need not be woken. It is only a guess.
  static bool HasHelper();

  // Calls run(task) for each task in [0, tasks), on up to `workers` threads. If a task throws, so
  // does ParallelFor, once all have ended.
  //
  // The caller may itself be a thread of the pool, and the rest of the pool may be just as busy. So
  // it takes tasks like any other worker, and waits only for tasks that someone is running.
  virtual void ParallelFor(int64_t workers, int64_t tasks, const std::function<void(int64_t)>& run,
                           Helpers then) const;

 private:
  int64_t threads_;
  Wake wake_;
};

}  // namespace jax_gemm::cpu
