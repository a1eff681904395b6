// Launches grouped products.
#pragma once

#include <cstddef>
#include <span>

#include "core/problem.h"
#include "cuda/vendor/vendor.h"

namespace jax_gemm::cuda {

// The problem must not be empty, and the workspace must be aligned.
void GroupedGemm(const Problem& problem, std::span<std::byte> workspace, cudaStream_t stream);

}  // namespace jax_gemm::cuda
