// Restates a Problem's matrices as cuBLASLt's. These are pure functions, which touch no device.
//
// cuBLASLt is column-major, so it computes out^T = b^T a^T: its A is our b, and its rows are our n.
#pragma once

#include <cstdint>
#include <optional>

#include "core/problem.h"
#include "cuda/lt/matmul.h"

namespace jax_gemm::cuda {

// What NVIDIA recommends from Hopper on.
inline constexpr int64_t kLtWorkspaceBytes = int64_t{32} << 20;

// Beyond this many calls, one launch of our own kernel is faster.
inline constexpr int64_t kMaxHostLoop = 1024;

// cuBLASLt does not document this limit, but XLA keeps to it.
inline constexpr int64_t kMaxLtBatch = 65535;

// Throws for a dtype that we never give to cuBLASLt.
cudaDataType_t ToCuda(DType dtype);

// A call for operands of this type, with the problem's hints but no matrices yet.
LtProblem PlainCall(const Problem& problem, DType dtype);

// cuBLASLt takes one batch axis. The host loops over the rest, folded axes included.
struct HostLoops {
  Loops outer;
  Axis batch;
};

HostLoops SplitBatch(const Problem& problem);

// A tensor as a column-major matrix, which it is if its rows are contiguous and do not overlap.
std::optional<LtMatrix> StoredMatrix(DType dtype, Slot slot, const Axis& rows, const Axis& cols,
                                     const Axis& batch);

// The product over these rows and matrices, for one index of Problem::outer_k. The caller fills in
// c and d.
std::optional<LtProblem> ProductCall(const Problem& problem, const Axis& m, const Axis& batch);

// The part of a workspace that cuBLASLt gets for itself, when our kernels need the rest.
int64_t LtShareOf(int64_t workspace_bytes);

}  // namespace jax_gemm::cuda
