// A host double of the CUTLASS instances. It computes what the table describes, and throws if that
// breaks one of TMA's rules. It proves the table and the routing, and nothing about CUTLASS.
#pragma once

#include "cuda/vendor.h"

namespace jax_gemm::testing {

void HostCutlass(const cuda::CutlassCall& call, cudaStream_t stream);

}  // namespace jax_gemm::testing
