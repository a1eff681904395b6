// Runs plain CUDA kernels on the host: one fiber per thread, one block at a time.
//
// Include it after the CUDA headers, whose markers it redefines.
#pragma once

namespace jax_gemm::testing {

struct Index {
  unsigned x;
};

// Calls entry(params) for each thread of each block. Between two barriers the threads run one after
// another, forwards or backwards, so a missing barrier gives a wrong result in one of the orders.
// Throws if the threads of a block do not all meet at the same barriers.
void RunGrid(const void* entry, const void* params, unsigned blocks, unsigned threads,
             bool backwards);

void Barrier(int line);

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
#define __launch_bounds__(threads)
#define __grid_constant__
#define __syncthreads() ::jax_gemm::testing::Barrier(__LINE__)
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
