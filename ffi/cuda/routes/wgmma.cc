// The routes through our kernel for sm_90a, which fuses the whole epilogue into dense and grouped
// products of 16-bit or fp8 operands. hopper/plan.cc chooses its tiles.
#include "cuda/hopper/params.h"
#include "cuda/hopper/plan.h"
#include "cuda/routes/list.h"
#include "cuda/routes/lt_staged.h"

namespace jax_gemm::cuda {
namespace {

int64_t KernelWorkspace(const Problem& problem, int64_t limit) {
  const std::optional<hopper::Plan> plan = hopper::MakePlan(problem, limit);
  return plan ? plan->workspace_bytes : 0;
}

// A dense product asks for none, because the cuBLASLt routes ask for more than this kernel uses.
int64_t WgmmaWorkspace(const Problem& problem, int64_t limit) {
  return problem.ragged == Ragged::kNone ? 0 : KernelWorkspace(problem, limit);
}

Plan PlanOf(const Problem& problem, const hopper::Plan& plan) {
  return {.name = hopper::KernelFor(problem.tensors.a.dtype, plan.tile_cols).name,
          .launch = [&problem, plan](Workspace workspace, Stream stream) {
            return hopper::Run(problem, plan, workspace, stream);
          }};
}

std::optional<Plan> PlanWgmma(const Problem& problem, int64_t workspace_bytes) {
  const std::optional<hopper::Plan> plan = hopper::MakePlan(problem, workspace_bytes);
  // cuBLASLt can split K, and so fills the GPU where a few deep tiles would not.
  if (!plan || (plan->leaves_gpu_idle && CanStage(problem, workspace_bytes))) return std::nullopt;
  return PlanOf(problem, *plan);
}

std::optional<Plan> PlanDerivative(const Problem& problem, int64_t workspace_bytes) {
  return problem.epilogue.derivative ? PlanWgmma(problem, workspace_bytes) : std::nullopt;
}

std::optional<Plan> PlanFp8(const Problem& problem, int64_t workspace_bytes) {
  const std::optional<hopper::Plan> plan = hopper::MakePlan(problem, workspace_bytes);
  if (!plan) return std::nullopt;
  // cuBLASLt's slabs take these too, but go through float32 for an epilogue.
  const bool suits_slabs =
      problem.ragged == Ragged::kNone && !problem.has_fp8_blocks() && !problem.epilogue.derivative;
  if (suits_slabs && (!problem.has_epilogue() || plan->leaves_gpu_idle)) return std::nullopt;
  return PlanOf(problem, *plan);
}

constexpr Set<EpilogueStep> kWgmmaSteps = {EpilogueStep::kBias,       EpilogueStep::kAux,
                                           EpilogueStep::kActivation, EpilogueStep::kGate,
                                           EpilogueStep::kResidual,   EpilogueStep::kDerivative,
                                           EpilogueStep::kSumOfOutput};

}  // namespace

constexpr Route kWgmmaDerivative = {
    .id = "wgmma derivative",
    .support = {.forms = {Form::kDense},
                .steps = {EpilogueStep::kActivation, EpilogueStep::kGate, EpilogueStep::kDerivative,
                          EpilogueStep::kSumOfOutput},
                .a = {kHalfTypes},
                .b = {kHalfTypes},
                .out = {kFloatTypes}},
    .architectures = {.first = 90, .last = 90},
    .plan = &PlanDerivative,
};

constexpr Route kWgmma = {
    .id = "wgmma",
    .support = {.forms = {Form::kDense, Form::kRaggedM, Form::kRaggedK},
                .steps = kWgmmaSteps,
                .a = {kHalfTypes},
                .b = {kHalfTypes},
                .out = {kFloatTypes}},
    .architectures = {.first = 90, .last = 90},
    .workspace = &WgmmaWorkspace,
    .plan = &PlanWgmma,
};

// The epilogue's inputs would need stages that the gathering warps have no part in.
constexpr Route kIndexedWgmma = {
    .id = "indexed wgmma",
    .support = {.forms = {Form::kIndexed},
                .steps = {EpilogueStep::kBias, EpilogueStep::kAux, EpilogueStep::kActivation,
                          EpilogueStep::kGate},
                .a = {kHalfTypes},
                .b = {kHalfTypes},
                .out = {kFloatTypes}},
    .architectures = {.first = 90, .last = 90},
    .workspace = &KernelWorkspace,
    .plan = &PlanWgmma,
};

constexpr Route kFp8Wgmma = {
    .id = "fp8 wgmma",
    .support = {.forms = {Form::kEncodedDense, Form::kEncodedRaggedM, Form::kEncodedRaggedK,
                          Form::kFp8Blocks},
                .steps = kWgmmaSteps,
                .a = kScaledFp8,
                .b = kScaledFp8,
                .out = {kFloatTypes}},
    .architectures = {.first = 90, .last = 90},
    .multiplies_fp8 = true,
    .workspace = &KernelWorkspace,
    .plan = &PlanFp8,
};

}  // namespace jax_gemm::cuda
