#include "testing/host_threads.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

namespace jax_gemm::testing {
namespace {

constexpr size_t kStackBytes = size_t{128} << 10;
constexpr size_t kCopyBytes = 16;
constexpr int kFinished = -1;

// swapcontext makes a system call, and an mma would make 64 of them. So a context only starts a
// fiber, and the compiler's own jumps switch between them.
using Jump = void* [5];

struct Copy {
  std::byte* to;
  const std::byte* from;
  size_t commit;
};

struct Fiber {
  Jump jump;
  std::unique_ptr<std::byte[]> stack{new std::byte[kStackBytes]};
  bool started = false;
  int waits_at = 0;
  WarpInstruction instruction = nullptr;
  void* operands = nullptr;
  std::vector<Copy> copies;
  size_t commits = 0;
};

struct alignas(kCopyBytes) Chunk {
  std::byte bytes[kCopyBytes];
};

struct Block {
  void (*entry)(const void*) = nullptr;
  const void* params = nullptr;
  Jump scheduler;
  std::vector<Fiber> fibers;
  std::vector<Chunk> shared;
  const char* fault = nullptr;
};

thread_local Block block;

Fiber& Current() { return block.fibers[threadIdx.x]; }

[[gnu::noinline, gnu::no_sanitize_address]] void JumpTo(Jump& to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::no_sanitize_address]] void Switch(Jump& from, Jump& to) {
  if (__builtin_setjmp(from) == 0) JumpTo(to);
}

// A fiber runs the same thread of every block that this host thread ever runs.
void FiberMain() {
  for (;;) {
    block.entry(block.params);
    if (!Current().copies.empty()) Fault("a thread ends before its copies do");
    Barrier(kFinished);
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void Start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, &FiberMain, 0);
  fiber.started = true;
  if (__builtin_setjmp(block.scheduler) == 0) setcontext(&context);
}

unsigned InOrder(unsigned i, unsigned count, bool backwards) {
  return backwards ? count - 1 - i : i;
}

[[noreturn]] void Abandon(const char* why) {
  block.fibers.clear();
  throw std::logic_error(why);
}

void RunToBarrier(unsigned first_thread, bool backwards) {
  for (;;) {
    void* operands[kLanes];
    for (unsigned i = 0; i < kLanes; ++i) {
      const unsigned lane = InOrder(i, kLanes, backwards);
      threadIdx.x = first_thread + lane;
      Fiber& fiber = Current();
      fiber.instruction = nullptr;
      fiber.started ? Switch(block.scheduler, fiber.jump) : Start(fiber);
      operands[lane] = fiber.operands;
    }
    const Fiber* lanes = &block.fibers[first_thread];
    if (std::ranges::count(lanes, lanes + kLanes, lanes->instruction, &Fiber::instruction) !=
        kLanes) {
      Abandon("the threads of a warp diverge at one of its instructions");
    }
    if (lanes->instruction == nullptr) return;
    lanes->instruction(operands);
  }
}

// Runs every thread to its next barrier, and returns where they stopped.
int Advance(const Grid& grid) {
  const unsigned warps = grid.threads / kLanes;
  for (unsigned i = 0; i < warps; ++i) {
    RunToBarrier(InOrder(i, warps, grid.backwards) * kLanes, grid.backwards);
  }
  if (block.fault != nullptr) Abandon(block.fault);
  const int barrier = block.fibers[0].waits_at;
  if (std::ranges::count(block.fibers, barrier, &Fiber::waits_at) != grid.threads) {
    Abandon("the threads of a block diverge at a barrier");
  }
  return barrier;
}

}  // namespace

void Barrier(int line) {
  Current().waits_at = line;
  Switch(Current().jump, block.scheduler);
}

void RunInWarp(WarpInstruction instruction, void* operands) {
  Fiber& fiber = Current();
  fiber.instruction = instruction;
  fiber.operands = operands;
  Switch(fiber.jump, block.scheduler);
}

std::byte* DynamicShared() { return reinterpret_cast<std::byte*>(block.shared.data()); }

void StartCopy(std::byte* to, const std::byte* from) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % kCopyBytes != 0) {
    Fault("cp.async needs aligned addresses");
  }
  std::memset(to, 0xFF, kCopyBytes);
  Current().copies.push_back({to, from, Current().commits});
}

void CommitCopies() { ++Current().commits; }

void WaitForCopies(size_t pending_commits) {
  Fiber& fiber = Current();
  std::erase_if(fiber.copies, [&](const Copy& copy) {
    constexpr std::byte kZeros[kCopyBytes] = {};
    const bool lands = copy.commit + pending_commits < fiber.commits;
    if (lands) std::memcpy(copy.to, copy.from == nullptr ? kZeros : copy.from, kCopyBytes);
    return lands;
  });
}

void Fault(const char* message) { block.fault = message; }

void RunGrid(const void* entry, const void* params, const Grid& grid) {
  block.entry = reinterpret_cast<void (*)(const void*)>(const_cast<void*>(entry));
  block.params = params;
  block.fault = nullptr;
  block.fibers.resize(grid.threads);
  block.shared = std::vector<Chunk>(grid.shared_bytes / kCopyBytes);
  gridDim.x = grid.blocks;
  for (unsigned i = 0; i < grid.blocks; ++i) {
    blockIdx.x = InOrder(i, grid.blocks, grid.backwards);
    if (grid.shared_bytes > 0) std::memset(DynamicShared(), 0xFF, grid.shared_bytes);
    while (Advance(grid) != kFinished) {
    }
  }
}

}  // namespace jax_gemm::testing
