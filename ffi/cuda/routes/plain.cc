// The routes without tensor cores. They take any sizes and strides on any GPU and need no
// workspace, so they always have a plan, and are what a product falls back on.
#include "cuda/kernels/dense.h"
#include "cuda/kernels/grouped.h"
#include "cuda/kernels/sums.h"
#include "cuda/routes/kernel_plan.h"
#include "cuda/routes/list.h"

namespace jax_gemm::cuda {
namespace {

int64_t SumWorkspace(const Problem& problem, int64_t /*limit*/) {
  return OperandSumWorkspace(problem);
}

std::optional<Plan> PlanOperandSum(const Problem& problem, int64_t /*workspace_bytes*/) {
  return Plan{.name = "sum kernel", .launch = [&](Workspace workspace, Stream stream) {
                SumOperand(problem, workspace, stream);
                return true;
              }};
}

std::optional<Plan> PlanTiled(const Problem& problem, int64_t /*workspace_bytes*/) {
  return Plan{.name = "tiled kernel", .launch = [&](Workspace /*workspace*/, Stream stream) {
                Launch(TiledParams{problem}, stream);
                return true;
              }};
}

std::optional<Plan> PlanGroupedPlain(const Problem& problem, int64_t /*workspace_bytes*/) {
  return PlanOnEverySm(GroupedPlainKernel(problem), problem);
}

std::optional<Plan> PlanWideTiled(const Problem& problem, int64_t /*workspace_bytes*/) {
  Plan plan = PlanOnEverySm(WideTiledKernel(problem), problem);
  // For a dense product, `explain` has one name for the fallback, whatever the dtype.
  if (problem.ragged == Ragged::kNone) plan.name = "tiled kernel";
  return plan;
}

std::optional<Plan> PlanScaledPlain(const Problem& problem, int64_t workspace_bytes) {
  return (problem.ragged == Ragged::kNone ? PlanTiled : PlanGroupedPlain)(problem, workspace_bytes);
}

constexpr FormatSet kScaledBytes = {
    .elements = kFp8Types.With({DType::kS8}), .scalings = {Scaling::kGiven}, .takes_blocks = true};

}  // namespace

constexpr Route kOperandSum = {
    .id = "operand sum",
    .support = {.forms = {Form::kDense, Form::kRaggedK, Form::kIndexed},
                .steps = {EpilogueStep::kSumOfOperand},
                .a = {kFloatTypes},
                .b = {kFloatTypes},
                .out = {kFloatTypes}},
    .is_partial = true,
    .workspace = &SumWorkspace,
    .plan = &PlanOperandSum,
};

constexpr Route kTiled = {
    .id = "tiled",
    .support = {.forms = {Form::kDense},
                .steps = {EpilogueStep::kAlpha, EpilogueStep::kBias, EpilogueStep::kAux,
                          EpilogueStep::kActivation, EpilogueStep::kGate, EpilogueStep::kBeta,
                          EpilogueStep::kResidual, EpilogueStep::kDerivative,
                          EpilogueStep::kSumOfOutput},
                .a = {kFloatTypes},
                .b = {kFloatTypes},
                .out = {kFloatTypes}},
    .uses_tensor_cores = false,
    .plan = &PlanTiled,
};

constexpr Route kGroupedPlain = {
    .id = "grouped plain",
    .support = {.forms = {Form::kRaggedM, Form::kRaggedK, Form::kIndexed},
                .steps = {EpilogueStep::kBias, EpilogueStep::kAux, EpilogueStep::kActivation,
                          EpilogueStep::kGate, EpilogueStep::kResidual, EpilogueStep::kDerivative},
                .a = {kFloatTypes},
                .b = {kFloatTypes},
                .out = {kFloatTypes}},
    .uses_tensor_cores = false,
    .plan = &PlanGroupedPlain,
};

constexpr Route kWideTiled = {
    .id = "wide tiled",
    .support = {.forms = {Form::kDense, Form::kRaggedM, Form::kRaggedK},
                .steps = {EpilogueStep::kAlpha, EpilogueStep::kBias, EpilogueStep::kBeta,
                          EpilogueStep::kResidual},
                .a = {kWideTypes},
                .b = {kWideTypes},
                .out = {kWideTypes}},
    .uses_tensor_cores = false,
    .plan = &PlanWideTiled,
};

// For a recipe's product that was lowered for a faster route, which this GPU then does not take.
constexpr Route kScaledPlain = {
    .id = "scaled plain",
    .support = {.forms = {Form::kEncodedDense, Form::kEncodedRaggedM, Form::kEncodedRaggedK,
                          Form::kFp8Blocks},
                .steps = {EpilogueStep::kBias, EpilogueStep::kAux, EpilogueStep::kActivation,
                          EpilogueStep::kGate, EpilogueStep::kResidual, EpilogueStep::kDerivative,
                          EpilogueStep::kSumOfOutput},
                .a = kScaledBytes,
                .b = kScaledBytes,
                .out = {kFloatTypes}},
    .uses_tensor_cores = false,
    .plan = &PlanScaledPlain,
};

}  // namespace jax_gemm::cuda
