#include "cuda/grouped_route.h"

#include <algorithm>
#include <initializer_list>
#include <span>

#include "cuda/gpu.h"
#include "cuda/grouped_kernels.h"
#include "cuda/hopper/plan.h"
#include "cuda/lt_matmul.h"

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

// The same for any number of groups. Beyond it our own kernel runs, which needs no table.
constexpr int64_t kMaxCutlassGroups = 8192;
constexpr int64_t kCutlassBytes =
    kCutlassScratchBytes + kMaxCutlassGroups * CutlassTable::kBytesPerGroup;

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

std::optional<CutlassPlan> PlanCutlass(const Problem& problem, int64_t workspace_bytes) {
  const Tensors& t = problem.tensors;
  const Epilogue& epilogue = problem.epilogue;
  const bool ragged_m = problem.ragged == Ragged::kM;
  const bool fits_bias =
      !t.bias[0].present || (t.bias[0].dtype == DType::kBF16 && problem.m.stride[kBias] == 0);
  const bool fits_epilogue = ragged_m ? fits_bias && !epilogue.gated && !epilogue.aux &&
                                            !epilogue.derivative && !t.residual.present
                                      : !problem.has_epilogue();
  if (!HasCutlassInstances() || problem.empty() || workspace_bytes < kCutlassBytes ||
      t.a.dtype != DType::kBF16 || t.out[0].dtype != DType::kBF16 || !fits_epilogue ||
      problem.batch.rank > 0 || problem.outer_k.rank > 0 || problem.groups.axis.size == 0 ||
      problem.groups.axis.size > kMaxCutlassGroups || problem.k.size == 0 ||
      Max(problem.m.size, problem.n.size) > INT32_MAX || !SuitsTensorCores(problem) ||
      !EpilogueMovesInRuns(problem, kChunkBytes / 2)) {
    return std::nullopt;
  }
  if (!ragged_m) return CutlassPlan{CutlassLayout::kKmKn, kCutlassTallRows};
  // Tiny groups are bound by memory, where wgmma gains nothing. A cluster spans two tall tiles.
  const int64_t rows = Average(problem).m;
  if (rows <= kFewRows) return std::nullopt;
  return CutlassPlan{problem.k.stride[kB] == 1 ? CutlassLayout::kMkNk : CutlassLayout::kMkKn,
                     rows > kCutlassTallRows ? kCutlassTallRows : kCutlassShortRows};
}

int64_t GroupedWorkspaceBytes(const Problem& problem, int64_t limit) {
  const int64_t usable = limit - kWorkspaceAlignment;
  int64_t bytes = PlanCutlass(problem, usable) ? kCutlassBytes : 0;
  if (const auto plan = hopper::MakePlan(problem, usable)) bytes = plan->workspace_bytes;
  return bytes > 0 ? bytes + kWorkspaceAlignment : 0;
}

std::string DescribeGrouped(const Problem& problem, int64_t workspace_bytes) {
  std::string name = problem.empty() || !SuitsTensorCores(problem)
                         ? GroupedPlainKernel(problem).name
                         : GroupedTensorCoreKernel(TensorCoreTileRows(problem)).name;
  const int64_t usable = workspace_bytes - kWorkspaceAlignment;
  if (const auto own = hopper::MakePlan(problem, usable)) {
    name += hopper::Describe(*own);
  } else if (const auto plan = PlanCutlass(problem, usable)) {
    name += " (on sm_90, CUTLASS " + std::to_string(plan->tile_rows) + "x" +
            std::to_string(kCutlassCols) + ")";
  }
  return name + (problem.sums_operand() ? " + sum kernel" : "");
}

}  // namespace jax_gemm::cuda
