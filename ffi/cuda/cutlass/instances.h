// The CUTLASS instances. Each takes minutes to compile, so each is an object of its own.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/cutlass/call.h"

namespace jax_gemm::cuda {

// Throws if CUTLASS reports an error.
template <CutlassLayout kLayout, int kTileRows>
void RunCutlassInstance(const CutlassCall& call, cudaStream_t stream);

}  // namespace jax_gemm::cuda
