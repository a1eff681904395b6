#include "cuda/grouped.h"

#include "cuda/grouped_kernels.h"
#include "cuda/grouped_route.h"

namespace jax_gemm::cuda {

static_assert(sizeof(TableParams) <= kMaxParamsBytes);

void GroupedGemm(const Problem& problem, std::span<std::byte> workspace, cudaStream_t stream) {
  const Vendor& vendor = GetVendor();
  const int device = vendor.current_device();
  const int sms = Min(vendor.multiprocessors(device), problem.hints.sm_count.value_or(INT32_MAX));
  // Only the device knows how many tiles there are, so the blocks stay until none is left.
  const auto launch = [&](const Kernel& kernel) {
    vendor.launch(kernel, sms * kGroupedBlocksPerSm, &problem, stream);
  };
  if (problem.sums_operand()) launch(GroupedSumKernel());

  const auto sm90 = PlanSm90(problem, static_cast<int64_t>(workspace.size()));
  if (sm90 && vendor.capability(device) == 90 && sms >= kSm90Cluster) {
    const TableParams params{problem, workspace.data() + kSm90ScratchBytes};
    vendor.launch(GroupedTableKernel(), 1, &params, stream);
    launch(GroupedZeroKernel());
    vendor.grouped_sm90({.layout = sm90->layout,
                         .tile_rows = sm90->tile_rows,
                         .groups = static_cast<int32_t>(problem.groups.axis.size),
                         .table = Sm90Table(params.table, problem.groups.axis.size),
                         .has_bias = problem.tensors.bias[0].present,
                         .epilogue = problem.epilogue,
                         .scratch = workspace.data(),
                         .device = device,
                         .sm_count = RoundDown(sms, kSm90Cluster)},
                        stream);
    return;
  }
  const Kernel& fast = GroupedTensorCoreKernel(TensorCoreTileRows(problem));
  // A new GPU may be running code that was compiled for an old one.
  const bool is_fast = SuitsTensorCores(problem) && vendor.compiled_for(fast) >= 80;
  launch(is_fast ? fast : GroupedPlainKernel(problem.products()));
}

}  // namespace jax_gemm::cuda
