// One try of a route that cuBLASLt may refuse at any step.
#pragma once

#include <span>
#include <stdexcept>

#include "core/problem.h"
#include "cuda/kernels/launch.h"
#include "cuda/lt/matmul.h"

namespace jax_gemm::cuda {

class Attempt {
 public:
  // Returns body(attempt). After a refusal the next route writes every result afresh, which it
  // could not do once a residual has been overwritten. Such a route is therefore rehearsed first.
  template <typename Body>
  static bool Run(const Problem& problem, cudaStream_t stream, const Body& body) {
    if (!problem.is_in_place()) return body(Attempt(stream, false));
    if (!body(Attempt(stream, true))) return false;
    if (body(Attempt(stream, false))) return true;
    throw std::runtime_error("cuBLASLt refused a product for which it had found an algorithm");
  }

  bool Multiply(const LtProblem& call, const LtPointers& pointers,
                std::span<std::byte> workspace) const {
    return rehearses_ ? LtAccepts(call, pointers, workspace, stream_)
                      : LtMatmul(call, pointers, workspace, stream_);
  }

  template <typename Params>
  void Launch(const Params& params) const {
    if (!rehearses_) cuda::Launch(params, stream_);
  }

  // For work that never comes with a residual.
  cudaStream_t stream() const { return stream_; }

 private:
  Attempt(cudaStream_t stream, bool rehearses) : stream_(stream), rehearses_(rehearses) {}

  cudaStream_t stream_;
  bool rehearses_;
};

}  // namespace jax_gemm::cuda
