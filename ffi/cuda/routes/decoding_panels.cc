// The routes that multiply packed, quantised weights of every format with 16-bit instructions. This
// file chooses the width of the kernel's tile and lays out its stages. An a that the kernel cannot
// read as it is gets converted into the workspace first, a window of rows at a time.
#include <algorithm>
#include <bit>
#include <optional>
#include <string>

#include "cuda/kernels/encoded_panels.h"
#include "cuda/kernels/slices.h"
#include "cuda/routes/decoding.h"
#include "cuda/routes/kernel_plan.h"
#include "cuda/routes/list.h"
#include "cuda/routes/slab_plan.h"

namespace jax_gemm::cuda {
namespace {

// With more windows, the kernel would spend its time on passing over the tiles of the others.
constexpr int64_t kMaxWindows = 64;
// From so many rows on, it is better to decode b once for cuBLASLt, if a copy of it is exact.
constexpr int64_t kLeastRowsToCopyB = 129;

bool IsAligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) % kChunkBytes == 0;
}

bool Suits(const Problem& problem) {
  const Tensors& t = problem.tensors;
  const OperandFormat& b = problem.formats.b;
  const auto is_aligned = [](const Tensor(&parts)[2]) {
    return std::ranges::all_of(parts, IsAligned);
  };
  const bool has_aligned_parameters = is_aligned(t.b_scale) && is_aligned(t.b_zero_point) &&
                                      is_aligned(t.b_offset) && is_aligned(t.b_outer_scale) &&
                                      is_aligned(t.b_outer_offset);
  // The kernel takes an int8 a only as floats that are still to be quantised.
  return IsFloat(t.a.dtype) && !problem.empty() && problem.k.size > 0 &&
         problem.k.size <= kMaxPanelDepth &&
         (b.block % kPanelLeastUnitSteps == 0 || b.blocks == 1) &&
         (IsInteger(b.element) || !b.has_zero_point) && is_aligned(t.b) &&
         (!b.has_blocks() || has_aligned_parameters);
}

RowForm FormOfRows(const Problem& problem) {
  const Tensor& a = problem.tensors.a;
  if (problem.has_integer_blocks()) return RowForm::kInt8Blocks;
  if (problem.formats.a.is_dynamic()) return RowForm::kInt8Rows;
  if (a.dtype == DType::kF32) return RowForm::kThirds;
  return MovesInRuns(problem, a, kA, problem.k, kChunkBytes / SizeOf(a.dtype)) ? RowForm::kInPlace
                                                                               : RowForm::kCopied;
}

// Gives a tensor of parameters its room at the end of a stage.
ParameterCopy AddParameter(const Problem& problem, const Tensor (&parts)[2], int64_t block,
                           PanelStages& stages) {
  if (!parts[0].present || block == 0) return {};
  const ParameterCopy copy = {
      .data = {parts[0].data, parts[1].data},
      .dtype = parts[0].dtype,
      .size = static_cast<int>(SizeOf(parts[0].dtype)),
      .at = stages.stage_bytes,
      .block_reciprocal = block >= problem.k.size
                              ? 0
                              : static_cast<uint32_t>(CeilDiv(int64_t{1} << 32, block / 8))};
  stages.stage_bytes += kBlockThreads * 4 * copy.size;
  return copy;
}

PanelStages LayOutStages(const Problem& problem, int tile_rows, int team_shift, int rounds) {
  const Tensors& t = problem.tensors;
  const OperandFormat& b = problem.formats.b;
  PanelStages stages{};
  stages.team_shift = team_shift;
  stages.teams = kPanelWarps >> team_shift;
  stages.cols = kPanelWarpCols << team_shift;

  stages.bits = BitsOf(b.element);
  stages.round_units = b.block % kPanelRoundSteps == 0 || b.blocks == 1 ? 1 : 2;
  stages.rounds = stages.bits > 4 ? 2 : Min(rounds, kPanelSegmentUnits / stages.round_units);
  stages.unit_steps = kPanelRoundSteps / stages.round_units;
  stages.segment_steps = stages.rounds * kPanelRoundSteps;
  stages.stage_steps = stages.teams * stages.segment_steps;
  stages.words = static_cast<int>(PackedWords(b.element, problem.k.size));
  stages.stage_words = stages.teams * stages.rounds * stages.bits;

  stages.row_form = FormOfRows(problem);
  stages.pieces = stages.row_form == RowForm::kThirds ? 3 : 1;
  stages.passes = stages.pieces * stages.round_units;
  stages.piece_bytes = 2 * stages.segment_steps;
  stages.chunk_shift = std::countr_zero(static_cast<unsigned>(stages.piece_bytes / kChunkBytes));
  stages.row_bytes = stages.pieces * stages.piece_bytes + kChunkBytes;
  stages.segment_stride =
      stages.row_form == RowForm::kInPlace ? stages.piece_bytes : stages.row_bytes;

  stages.warp_bytes = kPanelWarpCols * stages.segment_steps * stages.bits / 8;
  stages.a_at = kPanelWarps * stages.warp_bytes;
  stages.team_bytes = static_cast<int>(Min<int64_t>(problem.m.size, tile_rows)) * stages.row_bytes;
  stages.stage_bytes = RoundUp(stages.a_at + stages.teams * stages.team_bytes, 8 * kChunkBytes);
  stages.scale = AddParameter(problem, t.b_scale, b.block, stages);
  stages.zero_point = AddParameter(problem, t.b_zero_point, b.block, stages);
  stages.offset = AddParameter(problem, t.b_offset, b.block, stages);
  stages.outer_scale = AddParameter(problem, t.b_outer_scale, b.outer_block, stages);
  stages.outer_offset = AddParameter(problem, t.b_outer_offset, b.outer_block, stages);
  stages.has_only_scales = !b.has_zero_point && !b.has_offset && !b.has_outer_blocks();

  const int decoded_bytes = (b.has_offset ? 3 : 2) * kPanelBlockPassBytes;
  stages.count = Min((kPanelSharedBytes - decoded_bytes) / stages.stage_bytes, kPanelMostStages);
  stages.ring_bytes = stages.count * stages.stage_bytes;
  return stages;
}

// The narrowest tile that leaves no SM more than its two blocks, and that reads no more of a than
// of b. Its stages are deep, if enough of those fit. Those of the tall tile take so long that
// two are enough.
std::optional<PanelStages> ChooseStages(const Problem& problem, int tile_rows) {
  const int64_t wave = int64_t{kGroupedBlocksPerSm} * problem.hints.sm_count.value_or(kTypicalSms);
  const int64_t rows = Min<int64_t>(Average(problem).m, tile_rows);
  const int enough = tile_rows == kPanelFewRows ? 3 : 2;
  std::optional<PanelStages> chosen;
  for (int shift = tile_rows == kPanelFewRows ? 0 : 1; 1 << shift <= kPanelWarps; ++shift) {
    PanelStages stages = LayOutStages(problem, tile_rows, shift, 4);
    if (stages.count < enough) stages = LayOutStages(problem, tile_rows, shift, 2);
    if (stages.count < 2) continue;
    chosen = stages;
    const bool is_wide_enough =
        CountTiles(problem, {tile_rows, stages.cols, stages.stage_steps}) <= wave &&
        rows * stages.pieces * 16 <= int64_t{stages.cols} * stages.bits && stages.count >= enough;
    if (is_wide_enough || stages.cols >= problem.n.size * problem.products()) break;
  }
  return chosen;
}

// The workspace holds a window of a's copy, the scales of its rows, and then the sums of slices.
class PanelPlan {
 public:
  static std::optional<PanelPlan> Make(const Problem& problem, int tile_rows,
                                       int64_t workspace_bytes) {
    if (!Suits(problem)) return std::nullopt;
    const std::optional<PanelStages> stages = ChooseStages(problem, tile_rows);
    if (!stages) return std::nullopt;
    const PanelPlan plan(problem, tile_rows, *stages, workspace_bytes);
    const bool fits = plan.window_ > 0 && CeilDiv(plan.AllRows(), plan.window_) <= kMaxWindows;
    return fits ? std::optional(plan) : std::nullopt;
  }

  int64_t workspace_bytes() const { return copy_bytes_ + slices_.workspace_bytes(); }

  std::string Name() const {
    return (Copies() ? std::string(KernelFor(RowCopyParams{}).name) + " + " : "") +
           slices_.Name(EncodedPanelKernel(tile_rows_));
  }

  bool Launch(Workspace workspace, Stream stream) const {
    const Kernel& kernel = EncodedPanelKernel(tile_rows_);
    if (!IsCompiledFor(80, kernel, stream)) return false;
    PanelProblem panels{slices_.Cut(problem_, workspace.data() + copy_bytes_), stages_, 0,
                        INT64_MAX};
    if (!Copies()) {
      slices_.Launch(kernel, panels, stream);
      return true;
    }
    auto* scales = reinterpret_cast<float*>(workspace.data() + copied_rows_ * RowBytes());
    ReadCopy(workspace.data(), scales, panels);
    for (int64_t first = 0; first < AllRows(); first += window_) {
      cuda::Launch(RowCopyParams{.problem = problem_,
                                 .stages = stages_,
                                 .first_row = first,
                                 .rows = Min(copied_rows_, AllRows() - first),
                                 .segments = Segments(),
                                 .to = workspace.data(),
                                 .row_scales = scales},
                   stream);
      panels.window_begin = first * RowBytes() / 2;
      panels.window_end = (first + window_) * RowBytes() / 2;
      slices_.Launch(kernel, panels, stream);
    }
    return true;
  }

 private:
  PanelPlan(const Problem& problem, int tile_rows, const PanelStages& stages,
            int64_t workspace_bytes)
      : problem_(problem),
        tile_rows_(tile_rows),
        stages_(stages),
        copied_rows_(RowsThatFit(workspace_bytes)),
        // A tile that starts in a window may reach so far beyond it.
        window_(Copies() && copied_rows_ < AllRows() ? copied_rows_ - (tile_rows - 1) : AllRows()),
        copy_bytes_(copied_rows_ * RowBytes() + ScaleBytes()),
        slices_(problem, Tile(), ShouldSlice() ? workspace_bytes - copy_bytes_ : 0) {}

  DecodingTile Tile() const { return {tile_rows_, stages_.cols, stages_.stage_steps}; }
  bool Copies() const { return stages_.row_form != RowForm::kInPlace; }
  int64_t AllRows() const { return problem_.batch.size() * problem_.m.size; }
  int Segments() const { return static_cast<int>(CeilDiv(problem_.k.size, stages_.segment_steps)); }
  int64_t RowBytes() const { return int64_t{Segments()} * stages_.row_bytes; }

  int64_t ScaleBytes() const {
    return stages_.row_form == RowForm::kInt8Rows ? RoundUp(4 * AllRows(), kChunkBytes) : 0;
  }

  int64_t RowsThatFit(int64_t bytes) const {
    return Copies() ? Min(Max<int64_t>(bytes - ScaleBytes(), 0) / RowBytes(), AllRows()) : 0;
  }

  // Once most SMs have a tile, slices would gain less than their second launch costs.
  bool ShouldSlice() const {
    return window_ == AllRows() && 4 * CountTiles(problem_, Tile()) <
                                       int64_t{3} * problem_.hints.sm_count.value_or(kTypicalSms);
  }

  // Makes the copy the problem's a. Rows that were quantised as a whole remain integers with a
  // scale, and all others become plain floats.
  void ReadCopy(std::byte* rows, float* scales, Problem& problem) const {
    problem.tensors.a = {rows, TypeOfRows(stages_.row_form, problem.tensors.a.dtype), true};
    problem.formats.a = {.element = problem.tensors.a.dtype};
    if (stages_.row_form == RowForm::kInt8Rows) {
      problem.formats.a = {.element = DType::kS8, .scaling = Scaling::kGiven};
      problem.tensors.a_scale = {reinterpret_cast<std::byte*>(scales), DType::kF32, true};
    }
    int64_t inner_rows = 1;
    const auto add_outer_axis = [&](Axis& axis) {
      axis.stride.of[kA] = inner_rows * RowBytes() / 2;
      axis.stride.of[kAParams] = inner_rows;
      inner_rows *= axis.size;
    };
    add_outer_axis(problem.m);
    for (int i = problem.batch.rank - 1; i >= 0; --i) add_outer_axis(problem.batch.axes[i]);
  }

  const Problem& problem_;
  int tile_rows_;
  PanelStages stages_;
  int64_t copied_rows_;
  int64_t window_;  // In rows. It is not positive if the workspace is too small.
  int64_t copy_bytes_;
  SlicePlan slices_;
};

// A slab of b for cuBLASLt is exact in a 16-bit type only without blocks. Beside a float32 a it is
// float32 anyway, and saves the three pieces.
bool IsBetterCopied(const Problem& problem, int64_t workspace_bytes) {
  const bool is_large = problem.m.size >= kLeastRowsToCopyB;
  const bool gains =
      problem.tensors.a.dtype == DType::kF32 || (is_large && !problem.formats.b.has_blocks());
  return gains && problem.ragged == Ragged::kNone && !problem.has_integer_blocks() &&
         PlanSlabs(problem, workspace_bytes, Fp8Support::kNone);
}

// Ragged rows scatter around their average, but a group that overflows the short tile now and then
// costs less than the tall tile always would.
template <int kTileRows>
std::optional<PanelPlan> MakePlan(const Problem& problem, int64_t workspace_bytes) {
  const bool has_few_rows = Average(problem).m <= kPanelFewRows;
  if (kTileRows == kPanelFewRows && !has_few_rows) return std::nullopt;
  if (kTileRows == kPanelManyRows &&
      (has_few_rows || SumsIntegers(problem) || IsBetterCopied(problem, workspace_bytes))) {
    return std::nullopt;
  }
  return PanelPlan::Make(problem, kTileRows, workspace_bytes);
}

template <int kTileRows>
int64_t PanelWorkspace(const Problem& problem, int64_t limit) {
  const std::optional<PanelPlan> plan = MakePlan<kTileRows>(problem, limit);
  return plan ? plan->workspace_bytes() : 0;
}

template <int kTileRows>
std::optional<Plan> PlanPanels(const Problem& problem, int64_t workspace_bytes) {
  const std::optional<PanelPlan> plan = MakePlan<kTileRows>(problem, workspace_bytes);
  if (!plan) return std::nullopt;
  return Plan{.name = plan->Name(), .launch = [plan = *plan](Workspace workspace, Stream stream) {
                return plan.Launch(workspace, stream);
              }};
}

// It leaves out e5m2, which may be infinite, since the kernel multiplies some elements by zeros
// that a does not have.
constexpr FormatSet PanelWeights() {
  FormatSet set = kDecodedB;
  set.elements = kByteTypes.With({DType::kE4M3, DType::kS4, DType::kU4, DType::kE2M1, DType::kS6});
  set.packings = {Packing::kPanels};
  return set;
}

constexpr Support kPanels = {.forms = {Form::kEncodedDense, Form::kEncodedRaggedM},
                             .steps = kEncodedSteps,
                             .a = {.elements = kFloatTypes.With({DType::kS8}),
                                   .scalings = {Scaling::kNone, Scaling::kDynamic},
                                   .takes_blocks = true,
                                   .takes_partial_blocks = true},
                             .b = PanelWeights(),
                             .out = {kFloatTypes}};

}  // namespace

constexpr Route kShortPanels = {
    .id = "panels, few rows",
    .support = kPanels,
    .architectures = {.first = 80},
    .workspace = &PanelWorkspace<kPanelFewRows>,
    .plan = &PlanPanels<kPanelFewRows>,
};

constexpr Route kTallPanels = {
    .id = "panels, many rows",
    .support = kPanels,
    .architectures = {.first = 80},
    .workspace = &PanelWorkspace<kPanelManyRows>,
    .plan = &PlanPanels<kPanelManyRows>,
};

}  // namespace jax_gemm::cuda
