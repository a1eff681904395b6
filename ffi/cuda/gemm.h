// The CUDA back end's entry points. Each takes the routes to try, which are those of routes/list.h
// except in tests, and throws if none of them supports the problem.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "core/problem.h"
#include "cuda/routes/route.h"
#include "cuda/vendor/vendor.h"

namespace jax_gemm::cuda {

using Routes = std::span<const Route* const>;

// Enqueues the problem, without allocating, synchronising or reading device memory. A workspace of
// any size and alignment serves.
void Gemm(Routes routes, const Problem& problem, std::span<std::byte> workspace,
          cudaStream_t stream);

// The workspace worth asking for on any GPU, with its slack for alignment. It touches no device.
int64_t WorkspaceBytes(Routes routes, const Problem& problem, int64_t limit);

// Names the route that a recent GPU takes unless cuBLASLt finds no algorithm, and in brackets any
// that comes before it on particular architectures. It touches no device.
std::string Describe(Routes routes, const Problem& problem, int64_t workspace_bytes);

}  // namespace jax_gemm::cuda
