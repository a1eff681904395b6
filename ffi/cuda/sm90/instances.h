// The CUTLASS instances. Each takes minutes to compile, so each is an object of its own.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/sm90/call.h"

namespace jax_gemm::cuda {

// Throws if CUTLASS reports an error.
template <Sm90Layout kLayout, int kTileRows>
void RunSm90Instance(const Sm90Call& call, cudaStream_t stream);

}  // namespace jax_gemm::cuda
