#include "cuda/grouped.h"

#include "cuda/grouped_route.h"
#include "cuda/hopper/plan.h"
#include "cuda/kernels/grouped.h"
#include "cuda/kernels/sums.h"
#include "cuda/vendor/gpu.h"

namespace jax_gemm::cuda {

void GroupedGemm(const Problem& problem, std::span<std::byte> workspace, cudaStream_t stream) {
  if (problem.sums_operand()) SumOperand(problem, stream);
  const auto plan = hopper::MakePlan(problem, static_cast<int64_t>(workspace.size()));
  if (plan && hopper::Run(problem, *plan, workspace, stream)) return;

  const Kernel& fast = GroupedTensorCoreKernel(TensorCoreTileRows(problem));
  const bool is_fast = SuitsTensorCores(problem) && HasTensorCores(fast);
  LaunchOnEverySm(is_fast ? fast : GroupedPlainKernel(problem), problem, stream);
}

}  // namespace jax_gemm::cuda
