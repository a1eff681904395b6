// What every kernel source includes first. Without nvcc, it makes the source run on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>

#include "core/portability.h"
#include "cuda/vendor.h"

#ifndef __CUDACC__
#include "testing/host_threads.h"
#endif

#define JG_DEVICE __device__ inline __attribute__((always_inline))

namespace jax_gemm::cuda {

// The remainder tells the compiler the range. In a larger block, the further threads repeat the
// first ones.
JG_DEVICE int Thread() { return static_cast<int>(threadIdx.x % kBlockThreads); }

// The same, read anew. What is derived from it is then not computed ahead of an enclosing loop, and
// kept in registers that the code in between needs.
JG_DEVICE int FreshThread() {
#ifdef __CUDACC__
  unsigned thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(thread % kBlockThreads);
#else
  return Thread();
#endif
}

// Kernel::shared_bytes of them.
JG_DEVICE std::byte* DynamicShared() {
#ifdef __CUDACC__
  extern __shared__ __align__(1024) std::byte bytes[];
  return bytes;
#else
  return testing::DynamicShared();
#endif
}

#ifdef __CUDACC__
// Marks one load or store of shared memory. On the host, its bank conflicts are counted.
template <typename T>
JG_DEVICE T& InShared(T& value) {
  return value;
}
#endif

// Adds up, in order, the values of the threads whose indices are equal modulo kColumns. All threads
// must call it, and all get their column's total.
template <int kColumns>
JG_DEVICE float ColumnTotal(float value) {
  __shared__ float values[kBlockThreads];
  InShared(values[Thread()]) = value;
  __syncthreads();
  float total = 0;
  for (int i = Thread() % kColumns; i < kBlockThreads; i += kColumns) total += InShared(values[i]);
  __syncthreads();
  return total;
}

template <typename Params, void (*kFunction)(Params)>
const Kernel& Named(const char* name, int shared_bytes = 0, int threads = kBlockThreads,
                    int cluster_blocks = 1) {
#ifdef __CUDACC__
  const auto* entry = reinterpret_cast<const void*>(kFunction);
#else
  const void* entry = testing::HostEntry<Params, kFunction>();
#endif
  static const Kernel kernel{name, entry, shared_bytes, threads, cluster_blocks};
  return kernel;
}

}  // namespace jax_gemm::cuda
