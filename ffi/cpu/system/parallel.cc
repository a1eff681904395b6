#include "cpu/system/parallel.h"

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "cpu/system/lookahead.h"
#include "cpu/system/machine.h"

namespace jax_gemm::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Sleeping and waking again costs about this much, so a shorter wait is spent spinning.
constexpr std::chrono::microseconds kSpinTime{200};

// How long a helper waits for another loop. The pool's own work may wait as long for that thread,
// so this is no more than waking it again would take.
constexpr std::chrono::microseconds kStayTime{60};

// One loop after another could keep a helper from the pool's other work for good. So after this
// long it leaves, as soon as its loop has no more tasks.
constexpr std::chrono::milliseconds kTenure{5};

// Each wake is a system call, so the workers share them out as a tree.
constexpr int kFanOut = 4;

// Spinning only delays a thread that needs the same core. Yielding to any other would cost the rest
// of a time slice.
void YieldIfOn(int core) {
  if (core >= 0 && core == CurrentCore()) std::this_thread::yield();
}

// A caller and its helpers. A team outlives every loop, because a helper may start long after the
// loop that woke it has ended. It then joins whichever loop the team is running, or leaves.
//
// Only a thread that holds a task reads the fields of the loop, which cannot end before that task.
class Team {
 public:
  bool has_helper() const { return helpers_ > 0; }
  bool Claim() { return !is_claimed_ && !is_claimed_.exchange(true); }

  // Runs one loop, and gives up the claim.
  void Lead(int64_t helpers, int64_t tasks, const std::function<void(int64_t)>& run,
            const ThreadPool::Wake& wake, Helpers then) {
    then_.store(then, std::memory_order_relaxed);
    loop_ = {helpers, tasks, &run, &wake};
    leader_core_.store(CurrentCore(), std::memory_order_relaxed);
    unfinished_ = tasks;
    unclaimed_ = tasks;
    seats_ = helpers;
    Work();
    seats_ = 0;
    Wait();
    const std::exception_ptr error = std::exchange(error_, nullptr);
    is_claimed_ = false;
    if (error) std::rethrow_exception(error);
  }

 private:
  struct Loop {
    int64_t helpers;
    int64_t tasks;
    const std::function<void(int64_t)>* run;
    const ThreadPool::Wake* wake;
  };

  void Help() {
    Lookahead lookahead;
    const auto end = Clock::now() + kTenure;
    while (WaitForSeat(lookahead)) {
      helper_core_.store(CurrentCore(), std::memory_order_relaxed);
      Work();
      if (Clock::now() < end) continue;
      --helpers_;
      return;
    }
  }

  bool WaitForSeat(Lookahead& lookahead) {
    const auto deadline = Clock::now() + (then_ == Helpers::kStay ? kStayTime : Clock::duration());
    for (;;) {
      if (seats_ > 0 && seats_.fetch_sub(1) > 0) return true;
      if (Clock::now() < deadline) {
        if (!lookahead.FetchSome()) Relax();
        YieldIfOn(leader_core_);
        continue;
      }
      // A loop that began just now may have counted on this helper.
      --helpers_;
      if (seats_ <= 0) return false;
      ++helpers_;
    }
  }

  void WakeSome() {
    int64_t helpers = helpers_;
    for (int woken = 0; woken < kFanOut && helpers < loop_.helpers;) {
      if (!helpers_.compare_exchange_weak(helpers, helpers + 1)) continue;
      try {
        (*loop_.wake)([this] { Help(); });
      } catch (...) {
        --helpers_;
        throw;
      }
      ++helpers;
      ++woken;
    }
  }

  void Work() {
    const FlushSubnormals flush;
    int64_t done = 0;
    for (int64_t left = unclaimed_--; left > 0; left = unclaimed_--, ++done) {
      try {
        WakeSome();
        (*loop_.run)(loop_.tasks - left);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        error_ = std::current_exception();
      }
    }
    if (done > 0 && unfinished_.fetch_sub(done) == done && leader_sleeps_) {
      const std::scoped_lock lock(mutex_);
      finished_.notify_one();
    }
  }

  void Wait() {
    if (unfinished_ == 0) return;
    const auto deadline = Clock::now() + kSpinTime;
    while (unfinished_ > 0 && Clock::now() < deadline) {
      Relax();
      YieldIfOn(helper_core_);
    }
    if (unfinished_ == 0) return;
    std::unique_lock lock(mutex_);
    leader_sleeps_ = true;
    finished_.wait(lock, [this] { return unfinished_ == 0; });
    leader_sleeps_ = false;
  }

  alignas(64) Loop loop_{};
  std::atomic<int64_t> seats_ = 0;  // How many more helpers may join the loop.
  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<int64_t> helpers_ = 0;  // Those that were woken and have not left.
  std::atomic<int> leader_core_ = -1;
  std::atomic<int> helper_core_ = -1;  // Of the last one that joined.
  std::atomic<Helpers> then_ = Helpers::kLeave;
  std::atomic<bool> is_claimed_ = false;
  std::atomic<bool> leader_sleeps_ = false;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

// They are never destroyed, since a helper may still be waiting as the process ends.
std::array<Team, 128>& Teams() {
  static auto* const teams = new std::array<Team, 128>;
  return *teams;
}

// One call after another gets the first team, and so finds its helpers waiting. Returns null if so
// many calls run at once that none is free.
Team* ClaimTeam() {
  for (Team& team : Teams()) {
    if (team.Claim()) return &team;
  }
  return nullptr;
}

}  // namespace

bool ThreadPool::HasHelper() { return Teams().front().has_helper(); }

void ThreadPool::ParallelFor(int64_t workers, int64_t tasks,
                             const std::function<void(int64_t)>& run, Helpers then) const {
  if (Team* team = workers > 1 ? ClaimTeam() : nullptr) {
    return team->Lead(workers - 1, tasks, run, wake_, then);
  }
  const FlushSubnormals flush;
  for (int64_t task = 0; task < tasks; ++task) run(task);
}

}  // namespace jax_gemm::cpu
