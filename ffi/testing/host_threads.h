// Runs CUDA kernels on the host: one fiber per thread, one block at a time.
//
// Include it after the CUDA headers, whose markers it redefines.
#pragma once

#include <cstddef>

namespace jax_gemm::testing {

inline constexpr unsigned kLanes = 32;

struct Index {
  unsigned x;
};

struct Grid {
  unsigned blocks;
  unsigned threads;
  size_t shared_bytes;
  bool backwards;
};

// Calls entry(params) for each thread of each block. Between two barriers the warps run one after
// another, and so do their threads, forwards or backwards. A missing barrier thus gives a wrong
// result in one of the orders. Throws if the threads of a block do not all meet at the same
// barriers, or those of a warp at the same instructions.
void RunGrid(const void* entry, const void* params, const Grid& grid);

void Barrier(int line);

// Waits for the whole warp, then runs the instruction once on the operands of all its lanes.
using WarpInstruction = void (*)(void* const (&operands)[kLanes]);
void RunInWarp(WarpInstruction instruction, void* operands);

// Exactly Grid::shared_bytes, which are NaN when a block starts.
std::byte* DynamicShared();

// An asynchronous copy of 16 bytes, or of zeros if `from` is null. The target is NaN from now until
// the thread has waited for the copy, so that reading it too early or reusing it too soon both
// show.
void StartCopy(std::byte* to, const std::byte* from);
void CommitCopies();
void WaitForCopies(size_t pending_commits);

// Makes RunGrid throw, since a fiber cannot.
void Fault(const char* message);

template <typename Params, void (*kFunction)(Params)>
const void* HostEntry() {
  void (*entry)(const void*) = [](const void* params) {
    kFunction(*static_cast<const Params*>(params));
  };
  return reinterpret_cast<const void*>(entry);
}

}  // namespace jax_gemm::testing

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
inline thread_local jax_gemm::testing::Index threadIdx, blockIdx, gridDim;

#undef __global__
#undef __device__
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__
#define __device__
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __grid_constant__
#define __syncthreads() ::jax_gemm::testing::Barrier(__LINE__)
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
