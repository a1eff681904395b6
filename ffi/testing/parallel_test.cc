// A handler may run on a pool whose other threads are busy, so ParallelFor cannot count on help.
// Nor may its helpers keep the pool's threads from other work.
#include "cpu/system/parallel.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <queue>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/system/lookahead.h"

namespace jax_gemm::cpu {
namespace {

// The helpers start only after ParallelFor has returned. Each task must still run exactly once.
bool EndsWithoutHelp(int64_t workers, int64_t tasks) {
  std::vector<std::function<void()>> helpers;
  std::vector<int> runs(tasks);
  {
    const ThreadPool pool(workers, [&](const auto& helper) { helpers.push_back(helper); });
    pool.ParallelFor(workers, tasks, [&](int64_t task) { ++runs[task]; }, Helpers::kStay);
  }
  const bool was_done = std::ranges::count(runs, 1) == tasks;
  for (const auto& helper : helpers) helper();
  return was_done && !helpers.empty() && std::ranges::count(runs, 1) == tasks;
}

bool EndsWithoutAnyHelp() {
  for (const int workers : {2, 5, 64}) {
    for (const int tasks : {2, 7, 1000}) {
      if (!EndsWithoutHelp(workers, tasks)) return false;
    }
  }
  return true;
}

// A pool like XLA's. Its end waits for all that was queued, so a helper that stays is a stall.
class Threads {
 public:
  explicit Threads(int count) : threads_(count) {
    for (std::thread& thread : threads_) thread = std::thread([this] { Serve(); });
  }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() {
    for (size_t i = 0; i < threads_.size(); ++i) Schedule(nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  void Schedule(const std::function<void()>& work) {
    const std::scoped_lock lock(mutex_);
    queue_.push(work);
    has_work_.notify_one();
  }

  ThreadPool Pool() {
    return {std::ssize(threads_) + 1, [this](const auto& help) { Schedule(help); }};
  }

 private:
  void Serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      has_work_.wait(lock, [this] { return !queue_.empty(); });
      const std::function<void()> work = queue_.front();
      queue_.pop();
      lock.unlock();
      if (!work) return;
      work();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::queue<std::function<void()>> queue_;
  std::vector<std::thread> threads_;
};

// Far more threads than cores, in callers that compete for the same teams.
bool RunsEachTaskOnceAmongManyCallers() {
  Threads threads(7);
  const ThreadPool pool = threads.Pool();
  std::atomic<bool> is_right = true;
  std::vector<std::thread> callers(6);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int loop = 0; loop < 300; ++loop) {
        std::vector<int> runs(1 + loop % 23);
        pool.ParallelFor(
            2 + loop % 7, std::ssize(runs),
            [&](int64_t task) {
              ++runs[task];
              if (task % 5 == 0) std::this_thread::yield();
            },
            loop % 3 == 0 ? Helpers::kLeave : Helpers::kStay);
        if (std::ranges::count(runs, 1) != std::ssize(runs)) is_right = false;
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  return is_right;
}

// The helper is never idle for long here, and must give its thread back all the same.
bool AHelperLeavesAnEndlessSeriesOfLoops() {
  std::atomic<int> other_work = 0;
  std::atomic<int64_t> runs = 0;
  int64_t loops = 0;
  Threads threads(1);
  const ThreadPool pool = threads.Pool();
  for (int queued = 0; queued < 5; ++loops) {
    pool.ParallelFor(2, 4, [&](int64_t) { ++runs; }, Helpers::kStay);
    if (other_work < queued) continue;
    threads.Schedule([&] { ++other_work; });
    ++queued;
  }
  return runs == 4 * loops;
}

bool WakesNoSecondHelperWhileOneIsOnItsWay() {
  std::vector<std::function<void()>> helpers;
  const ThreadPool pool(2, [&](const auto& helper) { helpers.push_back(helper); });
  for (int loop = 0; loop < 10; ++loop) pool.ParallelFor(2, 4, [](int64_t) {}, Helpers::kStay);
  for (const auto& helper : helpers) helper();
  return helpers.size() == 1;
}

bool RecoversFromErrors() {
  const auto throws = [](const ThreadPool& pool, const std::function<void(int64_t)>& run) {
    try {
      pool.ParallelFor(2, 4, run, Helpers::kStay);
    } catch (const std::runtime_error&) {
      return true;
    }
    return false;
  };
  const ThreadPool broken(2, [](const auto&) { throw std::runtime_error("no thread"); });
  if (!throws(broken, [](int64_t) {})) return false;
  {
    Threads threads(1);
    if (!throws(threads.Pool(), [](int64_t) { throw std::runtime_error("task"); })) return false;
  }
  return EndsWithoutHelp(2, 4);
}

// After two steps of a model, each byte of the weights that follow is fetched once, and no other.
bool FetchesWhatFollowedBefore() {
  constexpr int64_t kSizes[] = {5000, 70001, 4096};
  const std::vector<char> weights(5000 + 70001 + 4096);
  const char* starts[] = {weights.data(), &weights[kSizes[0]], &weights[kSizes[0] + kSizes[1]]};
  for (int read = 0; read < 7; ++read) NoteRead(starts[read % 3], kSizes[read % 3]);

  Lookahead lookahead;
  const auto first = reinterpret_cast<uintptr_t>(weights.data());
  Lookahead::Range range = lookahead.Next();
  if (range.address != first + kSizes[0] || Lookahead().FetchSome()) return false;
  std::vector<int> fetches(weights.size());
  for (; range.bytes > 0; range = lookahead.Next()) {
    for (int64_t i = 0; i < range.bytes; ++i) ++fetches.at(range.address - first + i);
  }
  return std::ranges::count(fetches, 1) == std::ssize(fetches);
}

}  // namespace
}  // namespace jax_gemm::cpu

// NOLINTNEXTLINE(bugprone-exception-escape)
int main() {
  using namespace jax_gemm::cpu;  // NOLINT(google-build-using-namespace)
  alarm(60);                      // Turns a stall into a failure.
  const std::pair<const char*, bool (*)()> tests[] = {
      {"ends without help", &EndsWithoutAnyHelp},
      {"runs each task once among many callers", &RunsEachTaskOnceAmongManyCallers},
      {"a helper leaves an endless series of loops", &AHelperLeavesAnEndlessSeriesOfLoops},
      {"wakes no second helper while one is on its way", &WakesNoSecondHelperWhileOneIsOnItsWay},
      {"recovers from errors", &RecoversFromErrors},
      {"fetches what followed before", &FetchesWhatFollowedBefore}};
  for (const auto& [name, passes] : tests) {
    if (passes()) continue;
    std::printf("failed: %s\n", name);
    return 1;
  }
  return 0;
}
