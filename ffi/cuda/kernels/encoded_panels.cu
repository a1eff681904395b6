#include "cuda/kernels/encoded_panels.h"

#include "cuda/device/encoded_rows.h"
#include "cuda/device/panel_tile.h"
#include "cuda/device/slices.h"

namespace jax_gemm::cuda {
namespace {

// Cuts the bfloat16 off the top of each value, and leaves the rest of it, which is exact. Nothing
// is left of a value that is not finite.
JG_DEVICE Eight TakeUpperPieces(Eight& values) {
  Eight pieces;
  JG_UNROLL
  for (int i = 0; i < kRunSteps; ++i) {
    const float value = values.at[i];
    pieces.at[i] = IsFinite(value) ? AsFloat(AsBits(value) & 0xFFFF0000U) : value;
    values.at[i] = IsFinite(value) ? value - pieces.at[i] : 0;
  }
  return pieces;
}

// Converts the eight steps from k on of the patch's only row, which has this place in the copy.
JG_DEVICE void CopyRun(const RowCopyParams& params, const Patch& patch, const EncodedRows<1>& rows,
                       int64_t place, int k) {
  const Problem& problem = params.problem;
  const PanelStages& stages = params.stages;
  const QuantizedRun run = problem.has_integer_blocks()
                               ? QuantizeInBlocks(problem, RowOfA(problem, patch, 0), k)
                               : QuantizedRun{rows.Read(problem, patch, 0, k), {}};
  const int steps = stages.segment_steps;
  if (k >= params.segments * steps) return;
  const int step = k % steps;
  std::byte* segment = params.to + (place * params.segments + k / steps) * stages.row_bytes;
  if (problem.has_integer_blocks() && step % stages.unit_steps == 0) {
    auto* scales = reinterpret_cast<float*>(segment + stages.row_bytes - kChunkBytes);
    scales[step / stages.unit_steps] = run.scales[0];
  }
  Eight x = run.values;
  const Tensor to{segment, TypeOfRows(stages.row_form, problem.tensors.a.dtype), true};
  JG_NO_UNROLL
  for (int piece = 0; piece < stages.pieces; ++piece) {
    WriteRun(to, piece * steps + step, stages.pieces > 1 ? TakeUpperPieces(x) : x);
  }
}

// Each block that shares a row finds that row's range for itself.
__global__ void __launch_bounds__(kBlockThreads)
    CopyRows(const __grid_constant__ RowCopyParams params) {
  __shared__ EncodedRows<1> rows;
  const Problem& problem = params.problem;
  for (int64_t item = blockIdx.x; item < params.items(); item += gridDim.x) {
    const int64_t place = item / params.blocks_per_row();
    const int64_t row = params.first_row + place;
    const auto first =
        static_cast<int>(item % params.blocks_per_row()) * RowCopyParams::kBlockSteps;
    const Offsets matrix = problem.batch.Advance({}, row / problem.m.size);
    const Patch patch{problem.m.Advance(matrix, row % problem.m.size), 1, 0, 0};
    rows.Build(problem, patch);
    const int k = first + kRunSteps * Thread();
    if (k == 0 && params.stages.row_form == RowForm::kInt8Rows) {
      params.row_scales[row] = rows[0].scale;
    }
    CopyRun(params, patch, rows, place, k);
    __syncthreads();
  }
}

template <int kRows>
const Kernel& PanelKernel(const char* name) {
  return Named<PanelProblem, ForEachSlice<PanelTile<kRows>>>(name, kPanelSharedBytes);
}

}  // namespace

const Kernel& EncodedPanelKernel(int tile_rows) {
  return tile_rows == kPanelFewRows ? PanelKernel<kPanelFewRows>("16-row panel kernel")
                                    : PanelKernel<kPanelManyRows>("64-row panel kernel");
}

const Kernel& KernelFor(const RowCopyParams& /*params*/) {
  return Named<RowCopyParams, CopyRows>("row copy kernel");
}

}  // namespace jax_gemm::cuda
