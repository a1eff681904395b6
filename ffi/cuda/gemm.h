// The CUDA back end's entry point.
#pragma once

#include <cstddef>
#include <span>

#include "core/problem.h"
#include "cuda/vendor/vendor.h"

namespace jax_gemm::cuda {

// Enqueues the problem, without allocating, synchronising or reading device memory. A workspace of
// any size and alignment serves.
void Gemm(const Problem& problem, std::span<std::byte> workspace, cudaStream_t stream);

}  // namespace jax_gemm::cuda
