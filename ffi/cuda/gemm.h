// The CUDA back end's entry points. Each takes the routes to try, which are those of routes/list.h
// except in tests, and throws if none of them supports the problem.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/problem.h"
#include "cuda/routes/route.h"
#include "cuda/vendor/stream.h"

namespace jax_gemm::cuda {

using Routes = std::span<const Route* const>;

// How one call runs on one device.
struct Prepared {
  std::vector<const Route*> routes;  // Any partial ones, and then the one for the product.
  Kept kept;
};

// For XLA's initialize stage. It chooses the routes, and does all that may allocate, load or wait.
// It looks at the addresses of the buffers, but never at their contents. A workspace of any size
// and alignment serves.
Prepared Prepare(Routes routes, const Problem& problem, std::span<std::byte> workspace);

// For the execute stage. It only enqueues work, so it may be captured in a graph. The buffers may
// be others than those that were prepared, if they are aligned and aliased alike.
void Execute(const Prepared& prepared, const Problem& problem, std::span<std::byte> workspace,
             cudaStream_t stream);

// The routes that the next two functions should count on, for a GPU of this compute capability. It
// is 0 if the GPU is not known.
std::vector<const Route*> RoutesToPlanFor(Routes routes, int capability);

// The workspace worth asking for on any GPU, with its slack for alignment. It touches no device.
int64_t WorkspaceBytes(Routes routes, const Problem& problem, int64_t limit);

// Names the route that a recent GPU takes unless cuBLASLt finds no algorithm, and in brackets any
// that comes before it on particular architectures. It touches no device.
std::string Describe(Routes routes, const Problem& problem, int64_t workspace_bytes);

// Whether a GPU of this compute capability would multiply the problem's fp8 operands as they are,
// on its tensor cores. It touches no device.
bool MultipliesFp8(Routes routes, const Problem& problem, int64_t limit, int capability);

// The same question for a problem with an index, and whether its tensor cores would get it.
bool ReadsIndex(Routes routes, const Problem& problem, int64_t limit, int capability);

}  // namespace jax_gemm::cuda
