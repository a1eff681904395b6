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
  // Only the device knows how many tiles there are, so the blocks stay until none is left.
  const auto launch = [&](const Kernel& kernel) {
    vendor.launch(kernel, sms * kGroupedBlocksPerSm, &problem, stream);
  };
  if (problem.sums_operand()) SumOperand(problem, stream);
  const auto plan = hopper::MakePlan(problem, static_cast<int64_t>(workspace.size()));
  if (plan && hopper::Run(problem, *plan, workspace, stream)) return;

  const auto instance = PlanCutlass(problem, static_cast<int64_t>(workspace.size()));
  if (instance && Capability() == 90 && sms >= kCutlassCluster) {
    const TableParams params{problem, workspace.data() + kCutlassScratchBytes};
    vendor.launch(GroupedTableKernel(), 1, &params, stream);
    launch(GroupedZeroKernel());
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
  // A new GPU may be running code that was compiled for an old one.
  const bool is_fast =
      SuitsTensorCores(problem) && Min(vendor.compiled_for(fast), Capability()) >= 80;
  launch(is_fast ? fast : GroupedPlainKernel(problem.products()));
}

}  // namespace jax_gemm::cuda
