// Chooses the slices of K for a decoding kernel, and lays their sums out in the workspace.
//
// A product of few rows is bound by reading b, and only many blocks at once can draw the whole
// bandwidth of memory. So K is cut into as many slices as give every block of one wave a slice of
// one tile. More would only add to the sums that are written and read back.
#include "cuda/kernels/slices.h"

#include "cuda/kernels/layout.h"

namespace jax_gemm::cuda {
namespace {

// A shorter slice would be over before its pipeline has filled.
constexpr int64_t kLeastSliceDepth = 256;
// A sum takes 8 bytes to write and read back. This keeps that within the bytes of an int8 b.
constexpr int64_t kLeastStepsPerRow = 8;

int64_t WordsPerRow(const Problem& problem) {
  return RoundUp(problem.n.size, 4) + SlicedProblem::kNoteWords;
}

int64_t RowTiles(const Problem& problem, int tile_rows) {
  const int64_t whole = CeilDiv(problem.m.size, tile_rows);
  if (problem.ragged != Ragged::kM) return whole;
  const int64_t rows = Average(problem).m;
  const int64_t groups = Min(problem.groups.axis.size, CeilDiv(problem.m.size, rows));
  return Max(groups * CeilDiv(rows, tile_rows), whole);
}

}  // namespace

int64_t CountTiles(const Problem& problem, DecodingTile tile) {
  return problem.batch.size() * RowTiles(problem, tile.rows) *
         CeilDiv(problem.n.size, tile.cols / problem.products());
}

SlicePlan::SlicePlan(const Problem& problem, DecodingTile tile, int64_t workspace_bytes)
    : tiles_(CountTiles(problem, tile)), slice_depth_(problem.k.size) {
  const int64_t blocks =
      int64_t{kGroupedBlocksPerSm} * problem.hints.sm_count.value_or(kTypicalSms);
  if (tiles_ == 0 || tiles_ > blocks / 2) return;
  const int64_t rows = Min<int64_t>(Average(problem).m, tile.rows);
  const int64_t least = RoundUp(Max(kLeastSliceDepth, kLeastStepsPerRow * rows), tile.depth);
  slice_bytes_ = problem.products() * problem.batch.size() * problem.m.size * WordsPerRow(problem) *
                 SizeOf(DType::kU32);
  const int64_t most =
      Min(Min(blocks / tiles_, problem.k.size / least), workspace_bytes / slice_bytes_);
  if (most < 2) return;
  slice_depth_ = RoundUp(CeilDiv(problem.k.size, most), tile.depth);
  slices_ = CeilDiv(problem.k.size, slice_depth_);
}

std::string SlicePlan::Name(const Kernel& kernel) const {
  if (slices_ == 1) return kernel.name;
  return std::string(kernel.name) + " on " + std::to_string(slices_) + " slices of K + " +
         KernelFor(SliceSumParams{}).name;
}

SlicedProblem SlicePlan::Cut(const Problem& problem, std::byte* workspace) const {
  const bool in_quads = IsFloat(problem.tensors.out[0].dtype) && EpilogueMovesInRuns(problem, 4);
  SlicedProblem sliced{problem, slices_, slice_depth_, nullptr, 0, in_quads};
  if (slices_ == 1) return sliced;
  sliced.partials = reinterpret_cast<uint32_t*>(workspace);
  sliced.n.stride.of[kSum] = 1;
  sliced.plane_size = WordsPerRow(problem);
  const auto add_outer_axis = [&](Axis& axis) {
    axis.stride.of[kSum] = sliced.plane_size;
    sliced.plane_size *= axis.size;
  };
  add_outer_axis(sliced.m);
  for (int i = 0; i < sliced.batch.rank; ++i) add_outer_axis(sliced.batch.axes[i]);
  return sliced;
}

// The blocks stay until no slice is left. With groups, only the device knows how many there are.
unsigned SlicePlan::Blocks(const Problem& problem) const {
  const int64_t wave = int64_t{kGroupedBlocksPerSm} * UsableSms(problem.hints);
  return static_cast<unsigned>(problem.ragged == Ragged::kM ? wave : Min(wave, tiles_ * slices_));
}

}  // namespace jax_gemm::cuda
