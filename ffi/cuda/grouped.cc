#include "cuda/grouped.h"

#include "cuda/gpu.h"
#include "cuda/grouped_kernels.h"
#include "cuda/grouped_route.h"
#include "cuda/hopper/plan.h"
#include "cuda/sums.h"

namespace jax_gemm::cuda {

static_assert(sizeof(TableParams) <= kMaxParamsBytes);

void GroupedGemm(const Problem& problem, std::span<std::byte> workspace, cudaStream_t stream) {
  const Vendor& vendor = GetVendor();
  const int sms = UsableSms(problem.hints);
  if (problem.sums_operand()) SumOperand(problem, stream);
  const auto plan = hopper::MakePlan(problem, static_cast<int64_t>(workspace.size()));
  if (plan && hopper::Run(problem, *plan, workspace, stream)) return;

  const auto instance = PlanCutlass(problem, static_cast<int64_t>(workspace.size()));
  if (instance && Capability() == 90 && sms >= kCutlassCluster) {
    const TableParams params{problem, workspace.data() + kCutlassScratchBytes};
    vendor.launch(GroupedTableKernel(), 1, &params, stream);
    LaunchOnEverySm(GroupedZeroKernel(), problem, stream);
    vendor.grouped_cutlass({.layout = instance->layout,
                            .tile_rows = instance->tile_rows,
                            .groups = static_cast<int32_t>(problem.groups.axis.size),
                            .table = CutlassTable(params.table, problem.groups.axis.size),
                            .has_bias = problem.tensors.bias[0].present,
                            .epilogue = problem.epilogue,
                            .scratch = workspace.data(),
                            .device = vendor.current_device(),
                            .sm_count = RoundDown(sms, kCutlassCluster)},
                           stream);
    return;
  }
  const Kernel& fast = GroupedTensorCoreKernel(TensorCoreTileRows(problem));
  const bool is_fast = SuitsTensorCores(problem) && HasTensorCores(fast);
  LaunchOnEverySm(is_fast ? fast : GroupedPlainKernel(problem), problem, stream);
}

}  // namespace jax_gemm::cuda
