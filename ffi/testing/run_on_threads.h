// Runs a problem on the CPU back end, with a thread of its own for each one that it wakes.
#pragma once

#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/driver/gemm.h"
#include "testing/guarded.h"

namespace jax_gemm::testing {

inline void WithThreads(int64_t pool_size, const std::function<void(const cpu::ThreadPool&)>& run) {
  std::mutex mutex;
  std::vector<std::jthread> threads;
  const cpu::ThreadPool pool(pool_size, [&](const std::function<void()>& task) {
    const std::scoped_lock lock(mutex);
    threads.emplace_back(task);
  });
  run(pool);
  static int calls = 0;
  // The period shares no factor with those of the variants.
  guards_the_start = ++calls % 7 < 2;
}

inline void RunOnThreads(const Problem& problem, const cpu::Kernels& kernels, int64_t pool_size) {
  WithThreads(pool_size, [&](const cpu::ThreadPool& pool) { cpu::Gemm(problem, kernels, pool); });
}

}  // namespace jax_gemm::testing
