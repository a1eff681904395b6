#include "cuda/lt/calls.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace jax_gemm::cuda {
namespace {

// An operand may be contiguous along either of its axes.
std::optional<LtMatrix> Operand(DType dtype, Slot slot, const Axis& rows, const Axis& cols,
                                const Axis& batch) {
  if (auto matrix = StoredMatrix(dtype, slot, rows, cols, batch)) return matrix;
  // NOLINTNEXTLINE(readability-suspicious-call-argument)
  auto matrix = StoredMatrix(dtype, slot, cols, rows, batch);
  if (matrix) matrix->transposed = true;
  return matrix;
}

}  // namespace

cudaDataType_t ToCuda(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return CUDA_R_32F;
    case DType::kBF16:
      return CUDA_R_16BF;
    case DType::kF16:
      return CUDA_R_16F;
    case DType::kS8:
      return CUDA_R_8I;
    case DType::kE4M3:
      return CUDA_R_8F_E4M3;
    case DType::kE5M2:
      return CUDA_R_8F_E5M2;
    case DType::kS32:
      return CUDA_R_32I;
    case DType::kF64:
      return CUDA_R_64F;
    case DType::kC64:
      return CUDA_C_32F;
    case DType::kC128:
      return CUDA_C_64F;
    default:
      throw std::invalid_argument("cuBLASLt has no type for " + std::string(NameOf(dtype)));
  }
}

LtProblem PlainCall(const Problem& problem, DType dtype) {
  LtProblem call{};
  call.batch = 1;
  if (dtype == DType::kS8) call.compute = CUBLAS_COMPUTE_32I;
  if (dtype == DType::kF64 || dtype == DType::kC128) call.compute = CUBLAS_COMPUTE_64F;
  // Weights that were scaled block by block would be rounded, though no operand is float32.
  const bool may_round =
      problem.allow_tf32 && (!problem.formats.b.has_blocks() || problem.tensors.a.dtype == dtype);
  if ((dtype == DType::kF32 || dtype == DType::kC64) && may_round) {
    call.compute = CUBLAS_COMPUTE_32F_FAST_TF32;
  }
  call.fast_accumulation = IsFp8(dtype) && !problem.hints.split_accumulator;
  call.sm_count = problem.hints.sm_count.value_or(0);
  call.autotune = problem.hints.autotune;
  return call;
}

HostLoops SplitBatch(const Problem& problem) {
  HostLoops loops{.outer = problem.folded, .batch = kUnitAxis};
  for (int i = 0; i < problem.batch.rank; ++i) {
    Axis axis = problem.batch.axes[i];
    if (axis.size > loops.batch.size) std::swap(axis, loops.batch);
    if (axis.size != 1) loops.outer.axes[loops.outer.rank++] = axis;
  }
  return loops;
}

std::optional<LtMatrix> StoredMatrix(DType dtype, Slot slot, const Axis& rows, const Axis& cols,
                                     const Axis& batch) {
  const int64_t ld = cols.size == 1 ? rows.size : cols.stride[slot];
  if ((rows.size > 1 && rows.stride[slot] != 1) || ld < rows.size) return std::nullopt;
  if (std::max({rows.size, cols.size, ld}) > INT32_MAX || batch.stride[slot] < 0)
    return std::nullopt;
  return LtMatrix{ToCuda(dtype), rows.size, cols.size, ld, batch.stride[slot], false};
}

std::optional<LtProblem> ProductCall(const Problem& problem, const Axis& m, const Axis& batch) {
  const DType dtype = problem.tensors.a.dtype;
  if (problem.depth() == 0 || problem.empty()) return std::nullopt;
  if (problem.tensors.b[0].dtype != dtype || batch.size > kMaxLtBatch) return std::nullopt;
  if (SplitBatch(problem).outer.size() * problem.outer_k.size() > kMaxHostLoop) return std::nullopt;
  const auto a = Operand(dtype, kB, problem.n, problem.k, batch);
  const auto b = Operand(dtype, kA, problem.k, m, batch);
  if (!a || !b) return std::nullopt;
  LtProblem call = PlainCall(problem, dtype);
  call.a = *a;
  call.b = *b;
  call.batch = static_cast<int32_t>(batch.size);
  return call;
}

int64_t LtShareOf(int64_t workspace_bytes) {
  return RoundDown(Min(workspace_bytes / 4, kLtWorkspaceBytes), kWorkspaceAlignment);
}

}  // namespace jax_gemm::cuda
