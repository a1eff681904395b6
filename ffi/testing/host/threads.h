// Runs CUDA kernels on the host: one fiber per thread, one cluster of blocks at a time.
//
// It stands in for cuda/intrinsics/threads.h.
#pragma once

// These come first, because this file redefines their markers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>

#include "testing/host/banks.h"

namespace jax_gemm::testing {

inline constexpr unsigned kLanes = 32;

struct Index {
  unsigned x;
};

struct Grid {
  unsigned blocks;
  unsigned cluster_blocks;  // If above 1, the kernel must have no static shared memory.
  unsigned threads;
  size_t shared_bytes;
  bool backwards = false;
  BankCounts* banks = nullptr;  // Counting slows the run down.
};

// Calls entry(params) for each thread of each block. The warps take turns, forwards or backwards,
// and each runs as far as it can, as do its threads. A missing barrier thus gives a wrong result in
// one of the orders. Throws if no thread can go on, as when they do not all meet at a barrier.
void RunGrid(const void* entry, const void* params, const Grid& grid);

void Barrier(int line);
void ClusterBarrier();
void WaitUntil(const std::function<bool()>& is_ready);

// Waits for the whole warp, then runs the instruction once on the operands of all its lanes.
using WarpInstruction = void (*)(void* const (&operands)[kLanes]);
void RunInWarp(WarpInstruction instruction, void* operands);

// Exactly Grid::shared_bytes, which are NaN when a block starts.
std::byte* DynamicShared();
std::byte* DynamicSharedOf(unsigned rank);

// Asynchronous work happens as late as it may: when the thread that started it waits for it.
enum class Queue : uint8_t { kCopies, kProducts, kStores };
void Start(Queue queue, std::function<void()> work);
void Commit(Queue queue);
void Await(Queue queue, size_t pending_commits);

// For work that no one thread waits for. It happens, oldest first, when all are stuck.
void StartInBackground(std::function<void()> work);
// Makes such work of all that this thread has started in the queue.
void MoveToBackground(Queue queue);

// Makes RunGrid throw, since a fiber cannot.
void Fault(const char* message);

}  // namespace jax_gemm::testing

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
inline thread_local jax_gemm::testing::Index threadIdx, blockIdx, gridDim;

#undef __global__
#undef __device__
#undef __shared__
#undef __launch_bounds__
#undef __cluster_dims__
#undef __grid_constant__
#define __global__
#define __device__
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__
#define __syncthreads() ::jax_gemm::testing::Barrier(__LINE__)
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

#define JG_DEVICE inline __attribute__((always_inline))

namespace jax_gemm::cuda {

inline unsigned RereadThreadIndex() { return threadIdx.x; }
inline int Fresh(int x) { return x; }
inline void SyncWarp() {
  testing::RunInWarp([](void* const(& /*operands*/)[testing::kLanes]) {}, nullptr);
}

inline unsigned FromOtherLane(unsigned x, int bits) {
  struct Operands {
    unsigned given;
    int bits;
    unsigned taken;
  } own{x, bits, 0};
  const testing::WarpInstruction exchange = [](void* const(&operands)[testing::kLanes]) {
    for (unsigned lane = 0; lane < testing::kLanes; ++lane) {
      auto& to = *static_cast<Operands*>(operands[lane]);
      to.taken = static_cast<const Operands*>(operands[lane ^ to.bits])->given;
    }
  };
  testing::RunInWarp(exchange, &own);
  return own.taken;
}

inline void RaiseTo(unsigned* shared_by_all, unsigned x) {
  if (*shared_by_all < x) *shared_by_all = x;
}

inline std::byte* DynamicShared() { return testing::DynamicShared(); }

template <typename Params, void (*kFunction)(Params)>
const void* EntryOf() {
  void (*entry)(const void*) = [](const void* params) {
    kFunction(*static_cast<const Params*>(params));
  };
  return reinterpret_cast<const void*>(entry);
}

}  // namespace jax_gemm::cuda
