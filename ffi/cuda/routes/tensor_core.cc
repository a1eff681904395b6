// The routes through our mma.sync kernel, which serves grouped products from sm_80 on. The kernel
// moves its tensors in aligned chunks, so this file checks that they allow it, and then picks the
// tile that should be fastest on the average group.
//
// A token or two that visit a few experts make too few tiles to keep the memory busy. Those are
// split along K, into products in the workspace that a second kernel adds up and finishes.
#include <algorithm>
#include <span>

#include "cuda/kernels/grouped.h"
#include "cuda/kernels/layout.h"
#include "cuda/kernels/split_k.h"
#include "cuda/routes/kernel_plan.h"
#include "cuda/routes/list.h"

namespace jax_gemm::cuda {
namespace {

// Whether the precision, the layouts and the alignment suit the kernel.
bool SuitsTensorCores(const Problem& problem) {
  const Tensors& t = problem.tensors;
  const DType dtype = t.a.dtype;
  if (t.b[0].dtype != dtype || (dtype == DType::kF32 && !problem.allow_tf32)) return false;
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

// The one of kTensorCoreRows that should be fastest on the average group.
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

std::optional<Plan> PlanTensorCore(const Problem& problem, int64_t /*workspace_bytes*/) {
  if (problem.empty() || !SuitsTensorCores(problem)) return std::nullopt;
  return PlanOnTensorCores(GroupedTensorCoreKernel(TensorCoreTileRows(problem)), problem);
}

// Lowering asks for an index only where groups are large, so one tile has to do.
std::optional<Plan> PlanIndexed(const Problem& problem, int64_t /*workspace_bytes*/) {
  const Tensor& a = problem.tensors.a;
  if (problem.empty() || !SuitsTensorCores(problem) ||
      problem.index.stride >= kMaxLineBytes / SizeOf(a.dtype)) {
    return std::nullopt;
  }
  return PlanOnTensorCores(IndexedTensorCoreKernel(), problem);
}

// A split is a whole number of stages deep, and has enough of them to fill the pipeline.
constexpr int64_t kSplitMultiple = 64;
constexpr int64_t kMinSplitDepth = 256;
// The second launch should take about as long as this many steps of K on every multiprocessor.
constexpr int64_t kLaunchDepth = 768;
constexpr int64_t kFloatBytes = sizeof(float);

// The tile stores the products of gate and up only as aux, beside a result that nothing reads.
int64_t FloatsPerSplit(const Problem& problem) {
  return problem.m.size * problem.n.size * (problem.products() == 2 ? 3 : 1);
}

// How many splits fill the GPU and fit in the workspace. Under two, it is better not to split.
int64_t Splits(const Problem& problem, int64_t workspace_bytes) {
  const AverageGroup average = Average(problem);
  if (problem.empty() || problem.batch.size() > 1 || problem.outer_k.rank > 0 ||
      average.m > kFewRows || !SuitsTensorCores(problem)) {
    return 0;
  }
  const int64_t sms = problem.hints.sm_count.value_or(kTypicalSms);
  const int64_t tiles = Min(problem.groups.axis.size, CeilDiv(problem.m.size, average.m)) *
                        CeilDiv(problem.n.size * problem.products(), kTensorCoreCols);
  if (tiles == 0 || tiles >= sms || (sms - tiles) * problem.k.size < sms * kLaunchDepth) return 0;
  return std::min({kGroupedBlocksPerSm * sms / tiles, problem.k.size / kMinSplitDepth,
                   workspace_bytes / kFloatBytes / FloatsPerSplit(problem)});
}

int64_t SplitWorkspace(const Problem& problem, int64_t limit) {
  const int64_t splits = Splits(problem, limit);
  return splits < 2 ? 0 : splits * FloatsPerSplit(problem) * kFloatBytes;
}

// The workspace holds [split][part][m][n].
void RunSplit(const Problem& problem, int64_t depth, Workspace workspace, Stream stream) {
  const auto part = [&](int64_t index) {
    const int64_t offset = index * problem.m.size * problem.n.size * kFloatBytes;
    return Tensor{workspace.data() + offset, DType::kF32, true};
  };
  const auto lay_out = [](Problem& restated, Slot slot) {
    restated.m.stride.of[slot] = restated.n.size;
    restated.n.stride.of[slot] = 1;
  };
  const bool gated = problem.products() == 2;
  Axis splits{.size = CeilDiv(problem.k.size, depth), .stride = {}};
  splits.stride.of[kA] = depth * problem.k.stride[kA];
  splits.stride.of[kB] = depth * problem.k.stride[kB];
  splits.stride.of[kOut] = splits.stride.of[kSum] = FloatsPerSplit(problem);

  SplitKParams products{.problem = problem, .splits = splits, .depth = depth};
  lay_out(products.problem, kOut);
  products.problem.epilogue = {};
  products.problem.epilogue.gated = products.problem.epilogue.aux = gated;
  Tensors& t = products.problem.tensors = {};
  t.a = problem.tensors.a;
  std::ranges::copy(problem.tensors.b, t.b);
  t.out[0] = part(gated ? 2 : 0);
  for (int i = 0; gated && i < 2; ++i) t.aux[i] = part(i);
  stream.Launch(SplitKKernel(), UsableSms(problem.hints) * kGroupedBlocksPerSm, products);

  Problem sums = problem;
  lay_out(sums, kSum);
  sums.outer_k.rank = 1;
  sums.outer_k.axes[0] = splits;
  for (int i = 0; i < problem.products(); ++i) sums.tensors.sum[i] = part(i);
  LaunchOnEverySm(AddSplitsKernel(), sums, stream);
}

std::optional<Plan> PlanSplit(const Problem& problem, int64_t workspace_bytes) {
  const int64_t splits = Splits(problem, workspace_bytes);
  if (splits < 2) return std::nullopt;
  const int64_t depth = RoundUp(CeilDiv(problem.k.size, splits), kSplitMultiple);
  return Plan{.name = SplitKKernel().name,
              .launch = [&problem, depth](Workspace workspace, Stream stream) {
                if (!IsCompiledFor(80, SplitKKernel(), stream)) {
                  return false;
                }
                RunSplit(problem, depth, workspace, stream);
                return true;
              }};
}

// All three routes run the same epilogue.
constexpr Set<EpilogueStep> kTileSteps = {EpilogueStep::kBias,       EpilogueStep::kAux,
                                          EpilogueStep::kActivation, EpilogueStep::kGate,
                                          EpilogueStep::kResidual,   EpilogueStep::kDerivative};

constexpr Support SupportFor(Set<Form> forms) {
  return {.forms = forms,
          .steps = kTileSteps,
          .a = {kFloatTypes},
          .b = {kFloatTypes},
          .out = {kFloatTypes}};
}

}  // namespace

constexpr Route kGroupedSplitK = {
    .id = "grouped split K",
    .support = SupportFor({Form::kRaggedM}),
    .architectures = {.first = 80},
    .workspace = &SplitWorkspace,
    .plan = &PlanSplit,
};

constexpr Route kGroupedTensorCore = {
    .id = "grouped tensor-core",
    .support = SupportFor({Form::kRaggedM, Form::kRaggedK}),
    .architectures = {.first = 80},
    .plan = &PlanTensorCore,
};

constexpr Route kIndexedTensorCore = {
    .id = "indexed tensor-core",
    .support = {.forms = {Form::kIndexed},
                .steps = kTileSteps,
                .a = {kHalfTypes},
                .b = {kHalfTypes},
                .out = {kFloatTypes}},
    .architectures = {.first = 80},
    .plan = &PlanIndexed,
};

}  // namespace jax_gemm::cuda
