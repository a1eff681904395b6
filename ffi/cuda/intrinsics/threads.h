// What kernels need of a thread and its shared memory, beyond plain C++ and CUDA's own keywords.
//
// Only nvcc can compile the headers in this folder. Kernels include them by their full path, so a
// build with another compiler can supply headers of the same names earlier on its include path.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>

#define JG_DEVICE __device__ inline __attribute__((always_inline))

namespace jax_gemm::cuda {

// Reads threadIdx.x in a way that the compiler can neither move nor reuse.
JG_DEVICE unsigned RereadThreadIndex() {
  unsigned thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Returns x in a way that keeps the compiler from computing what is derived from it ahead of a
// loop.
JG_DEVICE int Fresh(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Orders a warp's accesses to shared memory. All its lanes must call it.
JG_DEVICE void SyncWarp() { __syncwarp(); }

// The x of the lane whose number differs from this one's in these bits. All lanes must call it.
JG_DEVICE unsigned FromOtherLane(unsigned x, int bits) { return __shfl_xor_sync(~0U, x, bits); }

JG_DEVICE void RaiseTo(unsigned* shared_by_all, unsigned x) { atomicMax(shared_by_all, x); }

// The block's Kernel::shared_bytes of shared memory.
JG_DEVICE std::byte* DynamicShared() {
  extern __shared__ __align__(1024) std::byte bytes[];
  return bytes;
}

// Marks one load or store of shared memory, so that tests can count its bank conflicts.
template <typename T>
JG_DEVICE T& InShared(T& value) {
  return value;
}

// The address by which Vendor::launch starts a kernel.
template <typename Params, void (*kFunction)(Params)>
const void* EntryOf() {
  return reinterpret_cast<const void*>(kFunction);
}

}  // namespace jax_gemm::cuda
