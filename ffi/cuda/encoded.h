// Runs a product with quantised or packed operands.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

#include "core/problem.h"

namespace jax_gemm::cuda {

// The problem is not empty, and the workspace is aligned.
void EncodedGemm(const Problem& problem, std::span<std::byte> workspace, cudaStream_t stream);

}  // namespace jax_gemm::cuda
