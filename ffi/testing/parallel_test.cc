// A handler may run on a pool whose other threads are busy, so ParallelFor cannot count on help.
#include "cpu/system/parallel.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <vector>

namespace jax_gemm::cpu {
namespace {

// The helpers start only after ParallelFor has returned. Each task must still run exactly once.
bool EndsWithoutHelp(int64_t workers, int64_t tasks) {
  std::vector<std::function<void()>> helpers;
  std::vector<int> runs(tasks);
  {
    const ThreadPool pool(workers, [&](const auto& helper) { helpers.push_back(helper); });
    pool.ParallelFor(workers, tasks, [&](int64_t task) { ++runs[task]; });
  }
  const bool was_done = std::ranges::count(runs, 1) == tasks;
  for (const auto& helper : helpers) helper();
  return was_done && !helpers.empty() && std::ranges::count(runs, 1) == tasks;
}

}  // namespace
}  // namespace jax_gemm::cpu

// NOLINTNEXTLINE(bugprone-exception-escape)
int main() {
  alarm(30);  // Turns a stall into a failure.
  for (const int workers : {2, 5, 64}) {
    for (const int tasks : {2, 7, 1000}) {
      if (jax_gemm::cpu::EndsWithoutHelp(workers, tasks)) continue;
      std::printf("%d workers did not run each of %d tasks once\n", workers, tasks);
      return 1;
    }
  }
  return 0;
}
