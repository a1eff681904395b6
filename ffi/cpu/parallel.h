// Runs independent tasks on a borrowed thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace jax_gemm::cpu {

struct ThreadPool {
  int64_t threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

// Calls run(task) for each task in [0, tasks), on up to `workers` threads. If a task throws, so
// does ParallelFor, once all have ended.
//
// The caller may itself be a thread of the pool, and the rest of the pool may be just as busy. So
// it takes tasks like any other worker, and waits only for tasks that someone is running.
void ParallelFor(const ThreadPool& pool, int64_t workers, int64_t tasks,
                 const std::function<void(int64_t)>& run);

}  // namespace jax_gemm::cpu
