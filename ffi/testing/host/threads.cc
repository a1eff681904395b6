#include "testing/host/threads.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cfenv>
#include <cstring>
#include <list>
#include <memory>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

namespace jax_gemm::testing {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;

// swapcontext makes a system call, and an mma would make 64 of them. So a context only starts a
// fiber, and the compiler's own jumps switch between them.
using Jump = void* [5];

enum class Stop : uint8_t { kNone, kCondition, kWarp, kBlock, kCluster, kEnd };

struct Pending {
  std::vector<std::pair<size_t, std::function<void()>>> work;  // With the number of its commit.
  size_t commits = 0;
};

struct Fiber {
  Jump jump;
  std::unique_ptr<std::byte[]> stack{new std::byte[kStackBytes]};
  bool started = false;
  Stop stop = Stop::kNone;
  int line = 0;
  const std::function<bool()>* is_ready = nullptr;
  WarpInstruction instruction = nullptr;
  void* operands = nullptr;
  std::array<Pending, 3> queues;
};

struct alignas(16) Chunk {
  std::byte bytes[16];
};

struct Cluster {
  void (*entry)(const void*) = nullptr;
  const void* params = nullptr;
  Grid grid{};
  unsigned first_block = 0;
  Jump scheduler;
  std::vector<Fiber> fibers;
  Fiber* current = nullptr;
  std::vector<std::vector<Chunk>> shared;
  std::list<std::function<void()>> background;
  std::array<SharedLog, kLanes> logs;  // Of the running warp.
  const char* fault = nullptr;
};

thread_local Cluster cluster;

[[gnu::noinline, gnu::no_sanitize_address]] void JumpTo(Jump& to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::no_sanitize_address]] void Switch(Jump& from, Jump& to) {
  if (__builtin_setjmp(from) == 0) JumpTo(to);
}

void Suspend(Stop stop) {
  cluster.current->stop = stop;
  Switch(cluster.current->jump, cluster.scheduler);
}

Pending& PendingIn(Queue queue) { return cluster.current->queues[static_cast<size_t>(queue)]; }

// A fiber runs a thread of every block that this host thread ever runs.
void FiberMain() {
  for (;;) {
    cluster.entry(cluster.params);
    for (const Pending& queue : cluster.current->queues) {
      if (!queue.work.empty()) Fault("a thread ends before its asynchronous work does");
    }
    Suspend(Stop::kEnd);
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void Begin(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, &FiberMain, 0);
  fiber.started = true;
  if (__builtin_setjmp(cluster.scheduler) == 0) setcontext(&context);
}

unsigned InOrder(unsigned i, unsigned count) { return cluster.grid.backwards ? count - 1 - i : i; }

[[noreturn]] void Abandon(const char* why) {
  cluster.fibers.clear();
  cluster.background.clear();
  throw std::logic_error(why);
}

// Lets the fibers go on if all of them have stopped at the same place, of this kind.
bool Release(std::span<Fiber> fibers, Stop stop) {
  const Fiber& first = fibers.front();
  const auto is_there = [&](const Fiber& fiber) {
    return fiber.stop == stop && (stop != Stop::kBlock || fiber.line == first.line) &&
           (stop != Stop::kWarp || fiber.instruction == first.instruction);
  };
  if (!std::ranges::all_of(fibers, is_there)) return false;
  for (Fiber& fiber : fibers) fiber.stop = Stop::kNone;
  return true;
}

// Returns whether any of its threads moved.
bool RunWarp(unsigned first_thread) {
  const std::span<Fiber> lanes(&cluster.fibers[first_thread], kLanes);
  blockIdx.x = cluster.first_block + first_thread / cluster.grid.threads;
  for (bool moved = false;;) {
    void* operands[kLanes];
    for (unsigned i = 0; i < kLanes; ++i) {
      const unsigned lane = InOrder(i, kLanes);
      Fiber& fiber = lanes[lane];
      if (fiber.stop == Stop::kNone || (fiber.stop == Stop::kCondition && (*fiber.is_ready)())) {
        threadIdx.x = first_thread % cluster.grid.threads + lane;
        cluster.current = &fiber;
        shared_log = cluster.grid.banks != nullptr ? &cluster.logs[lane] : nullptr;
        fiber.started ? Switch(cluster.scheduler, fiber.jump) : Begin(fiber);
        moved = true;
      }
      operands[lane] = fiber.operands;
    }
    if (cluster.grid.banks != nullptr) CountConflicts(cluster.logs, *cluster.grid.banks);
    if (!Release(lanes, Stop::kWarp)) return moved;
    lanes.front().instruction(operands);
  }
}

void RunCluster() {
  const Grid& grid = cluster.grid;
  const std::span<Fiber> all(cluster.fibers.data(), size_t{grid.cluster_blocks} * grid.threads);
  const auto warps = static_cast<unsigned>(all.size() / kLanes);
  while (!Release(all, Stop::kEnd)) {
    bool moved = false;
    for (unsigned i = 0; i < warps; ++i) moved |= RunWarp(InOrder(i, warps) * kLanes);
    if (cluster.fault != nullptr) Abandon(cluster.fault);
    for (size_t first = 0; first < all.size(); first += grid.threads) {
      moved |= Release(all.subspan(first, grid.threads), Stop::kBlock);
    }
    if (Release(all, Stop::kCluster) || moved) continue;
    if (cluster.background.empty()) Abandon("the threads wait for each other, or diverge");
    cluster.background.front()();
    cluster.background.pop_front();
  }
  if (!cluster.background.empty()) Abandon("a block ends before its copies do");
}

// XLA's threads flush subnormal numbers to zero, and a GPU does not.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  KeepSubnormals(const KeepSubnormals&) = delete;
  KeepSubnormals& operator=(const KeepSubnormals&) = delete;
  ~KeepSubnormals() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

}  // namespace

void Barrier(int line) {
  cluster.current->line = line;
  Suspend(Stop::kBlock);
}

void ClusterBarrier() { Suspend(Stop::kCluster); }

void WaitUntil(const std::function<bool()>& is_ready) {
  cluster.current->is_ready = &is_ready;
  Suspend(Stop::kCondition);
}

void RunInWarp(WarpInstruction instruction, void* operands) {
  cluster.current->instruction = instruction;
  cluster.current->operands = operands;
  Suspend(Stop::kWarp);
}

std::byte* DynamicShared() { return DynamicSharedOf(blockIdx.x - cluster.first_block); }

std::byte* DynamicSharedOf(unsigned rank) {
  return reinterpret_cast<std::byte*>(cluster.shared.at(rank).data());
}

void Start(Queue queue, std::function<void()> work) {
  Pending& pending = PendingIn(queue);
  pending.work.emplace_back(pending.commits, std::move(work));
}

void Commit(Queue queue) { ++PendingIn(queue).commits; }

void Await(Queue queue, size_t pending_commits) {
  Pending& pending = PendingIn(queue);
  auto due = pending.work.begin();
  for (; due != pending.work.end() && due->first + pending_commits < pending.commits; ++due) {
    due->second();
  }
  pending.work.erase(pending.work.begin(), due);
}

void StartInBackground(std::function<void()> work) {
  cluster.background.push_back(std::move(work));
}

void MoveToBackground(Queue queue) {
  StartInBackground([started = std::exchange(PendingIn(queue).work, {})] {
    for (const auto& [commit, work] : started) work();
  });
}

void Fault(const char* message) { cluster.fault = message; }

void RunGrid(const void* entry, const void* params, const Grid& grid) {
  if (grid.blocks % grid.cluster_blocks != 0) Abandon("the grid is not made of whole clusters");
  const KeepSubnormals keep;
  cluster.entry = reinterpret_cast<void (*)(const void*)>(const_cast<void*>(entry));
  cluster.params = params;
  cluster.grid = grid;
  cluster.fault = nullptr;
  cluster.fibers.resize(
      std::max(cluster.fibers.size(), size_t{grid.cluster_blocks} * grid.threads));
  Chunk nan;
  std::memset(&nan, 0xFF, sizeof nan);
  gridDim.x = grid.blocks;
  const unsigned clusters = grid.blocks / grid.cluster_blocks;
  for (unsigned i = 0; i < clusters; ++i) {
    cluster.first_block = InOrder(i, clusters) * grid.cluster_blocks;
    cluster.shared =
        std::vector(grid.cluster_blocks, std::vector(grid.shared_bytes / sizeof nan, nan));
    RunCluster();
  }
}

}  // namespace jax_gemm::testing
