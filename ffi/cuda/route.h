// What cuBLASLt can express of a problem. These are pure functions, which touch no device.
//
// cuBLASLt is column-major, so it computes out^T = b^T a^T: its A is our b, and its rows are our n.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/problem.h"
#include "cuda/lt/matmul.h"

namespace jax_gemm::cuda {

// What NVIDIA recommends from Hopper on.
inline constexpr int64_t kLtWorkspaceBytes = int64_t{32} << 20;

// Beyond this many calls, one launch of our own kernel is faster.
inline constexpr int64_t kMaxHostLoop = 1024;

cudaDataType_t ToCuda(DType dtype);

// A call for operands of this type, with the problem's hints but no matrices yet.
LtProblem PlainCall(const Problem& problem, DType dtype);

// cuBLASLt takes one batch axis. The host loops over the rest, folded axes included.
struct HostLoops {
  Loops outer;
  Axis batch;
};

HostLoops SplitBatch(const Problem& problem);

// The smallest 16-bit result for which cuBLASLt gets an epilogue. The host's double takes any.
int64_t SmallestLtEpilogue();

// The whole problem as one call per outer index, with the sum of an operand or without it.
std::optional<LtProblem> FusedCall(const Problem& problem, bool with_operand_sum);

// Only the product of `count` matrices of `rows` rows, for one index of Problem::outer_k, into
// sums whose rows are StagedLd apart.
std::optional<LtProblem> StagedCall(const Problem& problem, int64_t count, int64_t rows);

int64_t StagedLd(const Problem& problem);
DType SumType(const Problem& problem);

// How the staged route uses a workspace.
struct Staging {
  int64_t lt_bytes;
  int64_t slices;  // Partial sums of the output, per element of the sum.
  int64_t partial_bytes;
  int64_t count;  // Matrices and rows per step.
  int64_t rows;
};

// Nothing if not even a few rows fit.
std::optional<Staging> PlanStaging(const Problem& problem, int64_t workspace_bytes);

// The workspace worth asking for, with its slack for alignment.
int64_t WorkspaceBytes(const Problem& problem, int64_t limit);

// Names the route that runs unless cuBLASLt finds no algorithm.
std::string Describe(const Problem& problem, int64_t workspace_bytes);

}  // namespace jax_gemm::cuda
