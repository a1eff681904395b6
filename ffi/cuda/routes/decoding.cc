// The routes that decode a quantised or packed b in registers. They read b once and can do without
// a workspace, which suits few rows and groups, and they take what cuBLASLt cannot. A 16-bit a has
// a faster route of this kind, in decoding_half.cc.
#include "cuda/routes/decoding.h"

#include "cuda/kernels/encoded.h"
#include "cuda/kernels/slices.h"
#include "cuda/routes/kernel_plan.h"
#include "cuda/routes/list.h"

namespace jax_gemm::cuda {
namespace {

constexpr Support kDecoding = {.forms = {Form::kEncodedDense, Form::kEncodedRaggedM},
                               .steps = kEncodedSteps,
                               .a = kDecodedA,
                               .b = kDecodedB,
                               .out = kEncodedOut};

// Its sums of 32 steps get a scale, and nothing else.
constexpr Support TensorCoreSupport() {
  Support support = kDecoding;
  support.b.takes_offsets = false;
  return support;
}

constexpr Support FewRowsSupport() {
  Support support = kDecoding;
  support.a.takes_blocks = support.a.takes_partial_blocks = true;
  return support;
}

constexpr DecodingTile kManyRowsTile = {
    .rows = kEncodedManyRows, .cols = kEncodedCols, .depth = kEncodedManyRowsDepth};
constexpr DecodingTile kFewRowsTile = {
    .rows = kEncodedFewRows, .cols = kPanel, .depth = kEncodedFewRowsDepth};

// The kernel declines if it was compiled for an architecture before `oldest`.
Plan PlanInSlices(const Kernel& kernel, int oldest, const Problem& problem,
                  const SlicePlan& slices) {
  return {.name = slices.Name(kernel),
          .launch = [&kernel, oldest, &problem, slices](Workspace workspace, Stream stream) {
            if (!IsCompiledFor(oldest, kernel, stream)) return false;
            slices.Launch(kernel, slices.Cut(problem, workspace.data()), stream);
            return true;
          }};
}

bool SuitsTensorCore(const Problem& problem) {
  // The kernel multiplies in TF32, which holds every operand exactly but float32.
  const bool rounds = (problem.tensors.a.dtype == DType::kF32 && !problem.is_integer()) ||
                      problem.formats.b.element == DType::kF32;
  return Average(problem).m > int64_t{2} * kEncodedFewRows &&
         problem.formats.b.block % kEncodedRoundSteps == 0 && (!rounds || problem.allow_tf32);
}

int64_t TensorCoreWorkspace(const Problem& problem, int64_t limit) {
  return SuitsTensorCore(problem) ? SlicePlan(problem, kManyRowsTile, limit).workspace_bytes() : 0;
}

std::optional<Plan> PlanTensorCore(const Problem& problem, int64_t workspace_bytes) {
  if (!SuitsTensorCore(problem)) return std::nullopt;
  return PlanInSlices(EncodedTensorCoreKernel(), 80, problem,
                      SlicePlan(problem, kManyRowsTile, workspace_bytes));
}

int64_t FewRowsWorkspace(const Problem& problem, int64_t limit) {
  return SlicePlan(problem, kFewRowsTile, limit).workspace_bytes();
}

std::optional<Plan> PlanFewRows(const Problem& problem, int64_t workspace_bytes) {
  return PlanInSlices(EncodedFewRowsKernel(), 0, problem,
                      SlicePlan(problem, kFewRowsTile, workspace_bytes));
}

}  // namespace

constexpr Route kDecodingTensorCore = {
    .id = "decoding tensor-core",
    .support = TensorCoreSupport(),
    .architectures = {.first = 80},
    .workspace = &TensorCoreWorkspace,
    .plan = &PlanTensorCore,
};

constexpr Route kDecodingFewRows = {
    .id = "decoding few-row",
    .support = FewRowsSupport(),
    .uses_tensor_cores = false,
    .workspace = &FewRowsWorkspace,
    .plan = &PlanFewRows,
};

}  // namespace jax_gemm::cuda
