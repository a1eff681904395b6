// What every kernel source includes first.
#pragma once

#include "core/portability.h"
#include "cuda/intrinsics/threads.h"
#include "cuda/vendor/vendor.h"

namespace jax_gemm::cuda {

// The remainder tells the compiler the range. In a larger block, the further threads repeat the
// first ones.
JG_DEVICE int Thread() { return static_cast<int>(threadIdx.x % kBlockThreads); }

// The same, read anew. What is derived from it is then not computed ahead of an enclosing loop, and
// kept in registers that the code in between needs.
JG_DEVICE int FreshThread() { return static_cast<int>(RereadThreadIndex() % kBlockThreads); }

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

// Describes a kernel for Vendor::launch. The name is the one that `explain` and errors show.
template <typename Params, void (*kFunction)(Params)>
const Kernel& Named(const char* name, int shared_bytes = 0, int threads = kBlockThreads,
                    int cluster_blocks = 1) {
  static const Kernel kernel{name, EntryOf<Params, kFunction>(), shared_bytes, threads,
                             cluster_blocks};
  return kernel;
}

}  // namespace jax_gemm::cuda
