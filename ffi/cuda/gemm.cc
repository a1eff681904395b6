// Tries the routes from fastest to most general. cuBLASLt may refuse at any step; the next route
// then writes every result afresh.
#include "cuda/gemm.h"

#include <cstdint>

#include "cuda/encoded.h"
#include "cuda/grouped.h"
#include "cuda/hopper/plan.h"
#include "cuda/kernels/dense.h"
#include "cuda/kernels/grouped.h"
#include "cuda/kernels/sums.h"
#include "cuda/lt/matmul.h"
#include "cuda/route.h"
#include "cuda/routes/attempt.h"
#include "cuda/vendor/gpu.h"

namespace jax_gemm::cuda {
namespace {

constexpr int64_t kRowsPerSlice = 32;

std::span<std::byte> Aligned(std::span<std::byte> workspace) {
  const auto address = reinterpret_cast<uintptr_t>(workspace.data());
  const size_t skip = RoundUp(address, kWorkspaceAlignment) - address;
  // The same size wherever it starts, so that the choice of algorithm repeats from run to run.
  if (workspace.size() <= kWorkspaceAlignment) return {};
  return workspace.subspan(skip, workspace.size() - kWorkspaceAlignment);
}

std::byte* AddressIn(const Tensor& tensor, int64_t offset) {
  return tensor.present ? tensor.At(offset) : nullptr;
}

bool RunFused(const Problem& problem, bool with_operand_sum, std::span<std::byte> workspace,
              const Attempt& attempt) {
  const auto call = FusedCall(problem, with_operand_sum);
  if (!call) return false;
  const Tensors& t = problem.tensors;
  const bool derivative = problem.epilogue.derivative;
  const Loops outer = SplitBatch(problem).outer;
  for (int64_t index = 0; index < outer.size(); ++index) {
    const Offsets at = outer.Advance({}, index);
    const LtPointers pointers{
        .a = t.b[0].At(at[kB]),
        .b = t.a.At(at[kA]),
        .c = AddressIn(t.residual, at[kResidual]),
        .d = t.out[0].At(at[kOut]),
        .bias = derivative || with_operand_sum ? AddressIn(t.sum[0], 0)
                                               : AddressIn(t.bias[0], at[kBias]),
        .aux = derivative ? t.z[0].At(at[kZ]) : AddressIn(t.aux[0], at[kOut])};
    if (!attempt.Multiply(*call, pointers, workspace)) return false;
  }
  return true;
}

// cuBLASLt writes unrounded products to the workspace, a piece at a time, and our kernel finishes
// them.
class StagedRun {
 public:
  StagedRun(const Problem& problem, const Staging& staging, std::span<std::byte> workspace,
            const Attempt& attempt)
      : problem_(problem),
        staging_(staging),
        loops_(SplitBatch(problem)),
        lt_workspace_(workspace.first(staging.lt_bytes)),
        partials_(reinterpret_cast<float*>(workspace.data() + staging.lt_bytes)),
        products_(workspace.data() + staging.lt_bytes + staging.partial_bytes),
        attempt_(attempt) {}

  bool Run() const {
    if (staging_.slices > 0) GetVendor().zero(partials_, staging_.partial_bytes, attempt_.stream());
    for (int64_t index = 0; index < loops_.outer.size(); ++index) {
      for (int64_t first = 0; first < loops_.batch.size; first += staging_.count) {
        const Offsets matrix = loops_.batch.Advance(loops_.outer.Advance({}, index), first);
        for (int64_t row = 0; row < problem_.m.size; row += staging_.rows) {
          if (!Step(problem_.m.Advance(matrix, row), Min(staging_.count, loops_.batch.size - first),
                    Min(staging_.rows, problem_.m.size - row))) {
            return false;
          }
        }
      }
    }
    if (staging_.slices > 0) SumPartials(problem_, partials_, staging_.slices, attempt_.stream());
    return true;
  }

 private:
  bool Step(const Offsets& corner, int64_t count, int64_t rows) const {
    const Tensors& t = problem_.tensors;
    const int64_t ld = StagedLd(problem_);
    auto call = StagedCall(problem_, count, rows);
    if (!call) return false;
    // cuBLASLt sums over one axis. Each index of the others adds to the sums that are there.
    for (int64_t index = 0; index < problem_.outer_k.size(); ++index) {
      const Offsets at = problem_.outer_k.Advance(corner, index);
      call->adds_c = index > 0;
      for (int part = 0; part < problem_.products(); ++part) {
        LtPointers pointers{};
        pointers.a = t.b[part].At(at[kB]);
        pointers.b = t.a.At(at[kA]);
        pointers.c = pointers.d = products_ + part * count * rows * ld * SizeOf(SumType(problem_));
        if (!attempt_.Multiply(*call, pointers, lt_workspace_)) return false;
      }
    }
    if (problem_.is_wide()) {
      attempt_.Launch(
          WideEpilogueParams{problem_, corner, {count, loops_.batch.stride}, rows, products_, ld});
      return true;
    }
    const bool sums = staging_.slices > 0;
    attempt_.Launch(EpilogueParams{.epilogue = problem_.epilogue,
                                   .tensors = t,
                                   .corner = corner,
                                   .batch = {count, loops_.batch.stride},
                                   .m = {rows, problem_.m.stride},
                                   .n = problem_.n,
                                   .products = reinterpret_cast<const float*>(products_),
                                   .ld = ld,
                                   .slices = sums ? staging_.slices : CeilDiv(rows, kRowsPerSlice),
                                   .partials = sums ? partials_ : nullptr,
                                   .sum_size = SumSize(problem_)});
    return true;
  }

  const Problem& problem_;
  const Staging& staging_;
  HostLoops loops_;
  std::span<std::byte> lt_workspace_;
  float* partials_;
  std::byte* products_;
  const Attempt& attempt_;
};

}  // namespace

void Gemm(const Problem& problem, std::span<std::byte> workspace, cudaStream_t stream) {
  if (problem.empty()) {
    for (const Tensor& sum : problem.tensors.sum) {
      const int64_t bytes = sum.present ? SumSize(problem) * SizeOf(sum.dtype) : 0;
      if (bytes > 0) GetVendor().zero(sum.data, bytes, stream);
    }
    return;
  }
  workspace = Aligned(workspace);
  if (problem.is_encoded()) return EncodedGemm(problem, workspace, stream);
  if (problem.ragged != Ragged::kNone) return GroupedGemm(problem, workspace, stream);
  const auto run_fused = [&](bool with_operand_sum) {
    return Attempt::Run(problem, stream, [&](const Attempt& attempt) {
      return RunFused(problem, with_operand_sum, workspace, attempt);
    });
  };
  if (problem.sums_operand()) {
    if (run_fused(true)) return;
    SumOperand(problem, stream);
  }
  const auto run_wgmma = [&] {
    const auto plan = hopper::MakePlan(problem, static_cast<int64_t>(workspace.size()));
    return plan && hopper::Run(problem, *plan, workspace, stream);
  };
  // On sm_90, cuBLASLt's derivative with a bias gradient takes half as long again as ours.
  if (problem.epilogue.derivative && run_wgmma()) return;
  if (run_fused(false) || run_wgmma()) return;
  const auto staging = PlanStaging(problem, static_cast<int64_t>(workspace.size()));
  const auto staged = [&](const Attempt& attempt) {
    return staging && StagedRun(problem, *staging, workspace, attempt).Run();
  };
  if (Attempt::Run(problem, stream, staged)) return;
  if (problem.is_wide()) return LaunchOnEverySm(GroupedPlainKernel(problem), problem, stream);
  Launch(TiledParams{problem}, stream);
}

}  // namespace jax_gemm::cuda
