// The bias gradients that no product computes on the side.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/vendor/vendor.h"

namespace jax_gemm::cuda {

void SumOperand(const Problem& problem, cudaStream_t stream);

// Finishes the sum of the output from partial ones, which are [part][slice][SumSize].
void SumPartials(const Problem& problem, float* partials, int64_t slices, cudaStream_t stream);

}  // namespace jax_gemm::cuda
