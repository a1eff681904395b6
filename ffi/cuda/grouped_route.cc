#include "cuda/grouped_route.h"

#include <algorithm>
#include <initializer_list>
#include <span>

#include "cuda/hopper/plan.h"
#include "cuda/kernels/grouped.h"
#include "cuda/lt/matmul.h"
#include "cuda/vendor/gpu.h"

namespace jax_gemm::cuda {
namespace {

bool EpilogueMovesInRuns(const Problem& problem, int64_t width) {
  const Tensors& t = problem.tensors;
  const auto fit = [&](std::span<const Tensor> parts, Slot slot) {
    return std::ranges::all_of(parts, [&](const Tensor& part) {
      return MovesInRuns(problem, part, slot, problem.n, width);
    });
  };
  return fit(t.out, kOut) && fit(t.aux, kOut) && fit(t.bias, kBias) && fit(t.z, kZ) &&
         fit({&t.residual, 1}, kResidual);
}

}  // namespace

bool SuitsTensorCores(const Problem& problem) {
  const Tensors& t = problem.tensors;
  const DType dtype = t.a.dtype;
  if (problem.is_wide() || t.b[0].dtype != dtype || (dtype == DType::kF32 && !problem.allow_tf32))
    return false;
  const int64_t longest = std::max(
      {problem.m.stride[kA], problem.k.stride[kA], problem.n.stride[kB], problem.k.stride[kB]});
  if (longest >= kMaxLineBytes / SizeOf(dtype) || problem.k.size > INT32_MAX) return false;
  // The ragged axis is never the contiguous one, so a group of any size starts aligned.
  const bool ragged_m = problem.ragged == Ragged::kM;
  const Axis& a_inner = ragged_m ? problem.k : problem.m;
  const Axis& b_inner = ragged_m && problem.k.stride[kB] == 1 ? problem.k : problem.n;
  const int64_t width = kChunkBytes / SizeOf(dtype);
  return MovesInRuns(problem, t.a, kA, a_inner, width) &&
         MovesInRuns(problem, t.b[0], kB, b_inner, width) &&
         MovesInRuns(problem, t.b[1], kB, b_inner, width) && EpilogueMovesInRuns(problem, 4);
}

int TensorCoreTileRows(const Problem& problem) {
  const AverageGroup average = Average(problem);
  const bool ragged_m = problem.ragged == Ragged::kM;
  const int64_t all = problem.groups.axis.size;
  const int64_t groups = ragged_m ? Min(all, CeilDiv(problem.m.size, average.m)) : all;
  // Ragged rows scatter around their average, and a group that overflows a tile pays for two.
  const int64_t rows = ragged_m ? average.m + average.m / 4 : average.m;
  const int64_t columns =
      problem.batch.size() * CeilDiv(average.n * problem.products(), kTensorCoreCols);
  const int64_t blocks =
      int64_t{kGroupedBlocksPerSm} * problem.hints.sm_count.value_or(kTypicalSms);
  const auto time = [&](int tile_rows) {
    const auto waves =
        static_cast<double>(CeilDiv(groups * CeilDiv(rows, tile_rows) * columns, blocks));
    // Fetching b costs about what 64 more rows do, and the epilogue what 128 more steps do.
    return waves * (static_cast<double>(average.k) * (tile_rows + 64) + 128.0 * tile_rows);
  };
  return std::ranges::min(std::span(kTensorCoreRows).subspan(ragged_m ? 0 : 1), {}, time);
}

int64_t GroupedWorkspaceBytes(const Problem& problem, int64_t limit) {
  const auto plan = hopper::MakePlan(problem, limit - kWorkspaceAlignment);
  return plan && plan->workspace_bytes > 0 ? plan->workspace_bytes + kWorkspaceAlignment : 0;
}

std::string DescribeGrouped(const Problem& problem, int64_t workspace_bytes) {
  std::string name = problem.empty() || !SuitsTensorCores(problem)
                         ? GroupedPlainKernel(problem).name
                         : GroupedTensorCoreKernel(TensorCoreTileRows(problem)).name;
  const int64_t usable = workspace_bytes - kWorkspaceAlignment;
  if (const auto own = hopper::MakePlan(problem, usable)) name += hopper::Describe(*own);
  return name + (problem.sums_operand() ? " + sum kernel" : "");
}

}  // namespace jax_gemm::cuda
