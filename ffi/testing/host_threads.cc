#include "testing/host_threads.h"

#include <ucontext.h>

#include <cstddef>
#include <stdexcept>
#include <vector>

namespace jax_gemm::testing {
namespace {

constexpr size_t kStackBytes = size_t{64} << 10;
constexpr int kFinished = -1;

struct Fiber {
  ucontext_t context;
  std::vector<std::byte> stack = std::vector<std::byte>(kStackBytes);
  int waits_at = 0;
};

struct Block {
  void (*entry)(const void*) = nullptr;
  const void* params = nullptr;
  ucontext_t scheduler;
  std::vector<Fiber> fibers;
};

thread_local Block block;

void FiberMain() {
  block.entry(block.params);
  block.fibers[threadIdx.x].waits_at = kFinished;
}

void Start(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_flags = 0, .ss_size = kStackBytes};
  fiber.context.uc_link = &block.scheduler;
  makecontext(&fiber.context, &FiberMain, 0);
}

// Runs every thread to its next barrier, and returns where they stopped.
int Advance(bool backwards) {
  const auto threads = static_cast<unsigned>(block.fibers.size());
  for (unsigned i = 0; i < threads; ++i) {
    threadIdx.x = backwards ? threads - 1 - i : i;
    swapcontext(&block.scheduler, &block.fibers[threadIdx.x].context);
  }
  for (const Fiber& fiber : block.fibers) {
    if (fiber.waits_at != block.fibers[0].waits_at) {
      throw std::logic_error("the threads of a block diverge at a barrier");
    }
  }
  return block.fibers[0].waits_at;
}

}  // namespace

void Barrier(int line) {
  Fiber& fiber = block.fibers[threadIdx.x];
  fiber.waits_at = line;
  swapcontext(&fiber.context, &block.scheduler);
}

void RunGrid(const void* entry, const void* params, unsigned blocks, unsigned threads,
             bool backwards) {
  block.entry = reinterpret_cast<void (*)(const void*)>(const_cast<void*>(entry));
  block.params = params;
  block.fibers.resize(threads);
  gridDim.x = blocks;
  for (unsigned i = 0; i < blocks; ++i) {
    blockIdx.x = backwards ? blocks - 1 - i : i;
    for (Fiber& fiber : block.fibers) Start(fiber);
    while (Advance(backwards) != kFinished) {
    }
  }
}

}  // namespace jax_gemm::testing
