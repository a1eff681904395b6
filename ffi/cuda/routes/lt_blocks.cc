// The routes on which cuBLASLt multiplies two fp8 operands that have a scale for each block of K.
// They take only plain products, and read both operands in place.
//
// On sm_90, cuBLASLt takes float32 scales for blocks of 128, laid out as ours are. From Blackwell
// on it takes the MX format, into which a kernel first copies the scales.
#include "cuda/kernels/launch.h"
#include "cuda/kernels/layout.h"
#include "cuda/kernels/recipe.h"
#include "cuda/lt/calls.h"
#include "cuda/routes/list.h"

namespace jax_gemm::cuda {
namespace {

std::optional<LtProblem> CallFor(const Problem& problem, LtScales scales) {
  const Tensors& t = problem.tensors;
  const DType out = t.out[0].dtype;
  auto a = StoredMatrix(t.b[0].dtype, kB, problem.k, problem.n, kUnitAxis);
  const auto b = StoredMatrix(t.a.dtype, kA, problem.k, problem.m, kUnitAxis);
  const auto d = StoredMatrix(out, kOut, problem.n, problem.m, kUnitAxis);
  if (!a || !b || !d || problem.empty() || problem.ragged != Ragged::kNone ||
      problem.batch.rank > 0 || problem.n.size % kPanel != 0 ||
      (t.a.dtype == DType::kE5M2 && t.b[0].dtype == DType::kE5M2) ||
      !MovesInRuns(problem, t.a, kA, problem.k, kChunkBytes) ||
      !MovesInRuns(problem, t.b[0], kB, problem.k, kChunkBytes) ||
      !MovesInRuns(problem, t.out[0], kOut, problem.n, kChunkBytes / SizeOf(out))) {
    return std::nullopt;
  }
  a->transposed = true;
  LtProblem call = PlainCall(problem, t.a.dtype);
  call.a = *a;
  call.b = *b;
  call.c = call.d = *d;
  call.scales = scales;
  call.fast_accumulation = false;  // Neither mode has it.
  return call;
}

LtPointers PointersOf(const Problem& problem, const void* a_scale, const void* b_scale) {
  LtPointers pointers{};
  pointers.a = problem.tensors.b[0].data;
  pointers.b = problem.tensors.a.data;
  pointers.d = problem.tensors.out[0].data;
  pointers.a_scale = b_scale;
  pointers.b_scale = a_scale;
  return pointers;
}

std::optional<Plan> PlanBlocks(const Problem& problem, int64_t /*workspace_bytes*/) {
  const Tensors& t = problem.tensors;
  // cuBLASLt wants [blocks, lines], with rows of whole chunks.
  const auto suits = [&](const Tensor& scale, Slot slot, const Axis& lines,
                         const OperandFormat& format) {
    return format.block == kLongRecipeBlock &&
           (format.blocks == 1 || format.block_stride == lines.size) &&
           MovesInRuns(problem, scale, slot, lines, kChunkBytes / sizeof(float));
  };
  const std::optional<LtProblem> call = CallFor(problem, LtScales::kBlocks);
  if (!call || !suits(t.a_scale, kAParams, problem.m, problem.formats.a) ||
      !suits(t.b_scale[0], kBParams, problem.n, problem.formats.b)) {
    return std::nullopt;
  }
  return Plan{.name = "cuBLASLt fp8 blocks",
              .launch = [&problem, &t, call = *call](Workspace workspace, Stream stream) {
                const LtPointers pointers = PointersOf(problem, t.a_scale.data, t.b_scale[0].data);
                return LtTakesScaleModes() && LtMatmul(call, pointers, workspace, stream);
              }};
}

int64_t BlocksWorkspace(const Problem& problem, int64_t /*limit*/) {
  return PlanBlocks(problem, 0) ? kLtWorkspaceBytes : 0;
}

// It has no target yet.
MxScalesParams CopyOfScales(const Problem& problem, Slot slot) {
  const bool of_a = slot == kAParams;
  const Tensor& scale = of_a ? problem.tensors.a_scale : problem.tensors.b_scale[0];
  const OperandFormat& format = of_a ? problem.formats.a : problem.formats.b;
  const Axis& lines = of_a ? problem.m : problem.n;
  return {.scales = reinterpret_cast<const float*>(scale.data),
          .line_stride = lines.stride[slot],
          .block_stride = format.block_stride,
          .block = format.block,
          .lines = lines.size,
          .depth = problem.k.size,
          .to = nullptr};
}

// It is a multiple of kWorkspaceAlignment.
int64_t BytesOfMxScales(const Problem& problem) {
  return (CopyOfScales(problem, kAParams).words() + CopyOfScales(problem, kBParams).words()) *
         MxScalesParams::kTileBytes;
}

std::optional<Plan> PlanMx(const Problem& problem, int64_t workspace_bytes) {
  const std::optional<LtProblem> call = CallFor(problem, LtScales::kMx);
  if (!call || problem.formats.a.block % MxScalesParams::kSteps != 0 ||
      BytesOfMxScales(problem) > workspace_bytes) {
    return std::nullopt;
  }
  return Plan{.name = "MX scale kernel + cuBLASLt mxfp8",
              .launch = [&problem, call = *call](Workspace workspace, Stream stream) {
                if (!LtTakesScaleModes()) return false;
                MxScalesParams of_a = CopyOfScales(problem, kAParams);
                MxScalesParams of_b = CopyOfScales(problem, kBParams);
                of_a.to = reinterpret_cast<uint32_t*>(workspace.data());
                of_b.to = of_a.to + of_a.words();
                Launch(of_a, stream);
                Launch(of_b, stream);
                return LtMatmul(call, PointersOf(problem, of_a.to, of_b.to),
                                workspace.subspan(BytesOfMxScales(problem)), stream);
              }};
}

int64_t MxWorkspace(const Problem& problem, int64_t limit) {
  return PlanMx(problem, limit) ? BytesOfMxScales(problem) + kLtWorkspaceBytes : 0;
}

constexpr Support kFp8Blocks = {.forms = {Form::kFp8Blocks},
                                .steps = {},
                                .a = kScaledFp8,
                                .b = kScaledFp8,
                                .out = {kFloatTypes}};

}  // namespace

constexpr Route kLtFp8Blocks = {
    .id = "cuBLASLt fp8 blocks",
    .support = kFp8Blocks,
    .architectures = {.first = 90, .last = 90},
    .multiplies_fp8 = true,
    .workspace = &BlocksWorkspace,
    .plan = &PlanBlocks,
};

constexpr Route kLtMxFp8 = {
    .id = "cuBLASLt mxfp8",
    .support = kFp8Blocks,
    .architectures = {.first = 100},
    .multiplies_fp8 = true,
    .workspace = &MxWorkspace,
    .plan = &PlanMx,
};

}  // namespace jax_gemm::cuda
