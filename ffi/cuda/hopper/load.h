// The thread that drives the copy engine.
#pragma once

#include <cstddef>

#include "cuda/hopper/fp8.h"
#include "cuda/hopper/pipeline.h"

namespace jax_gemm::cuda::hopper {

// One thread has to start a step's copies faster than eight warps multiply it. So all that is the
// same for each step is a template argument, and the compiler moves the rest out of the loop.
template <int kCols, bool kAAlongK, bool kBAlongK, bool kSharesB>
JG_DEVICE void LoadOperands(const Params& params, Pipeline<kCols>& pipeline, const Tile& tile) {
  constexpr int kAllOfB = kCols / kBox;
  constexpr int kOwnOfB = kSharesB ? kAllOfB / kCluster : kAllOfB;
  const int first_of_b = kSharesB ? Rank() * kOwnOfB : 0;
  const int gate_boxes = kAllOfB / params.problem.products();
  const Tensors& t = params.problem.tensors;
  const int n = static_cast<int>(params.problem.n.size);
  // An operand with an index is left to gather.h.
  const bool loads_a = !params.problem.index.Serves(kA);
  const bool loads_b = !params.problem.index.Serves(kB);
  const int bytes = ((loads_a ? kWorkerGroups : 0) + (loads_b ? kAllOfB : 0)) * kBoxBytes;
  JG_NO_UNROLL
  for (int k = tile.k_begin; k < tile.k_end; k += kBox, pipeline.Advance()) {
    const auto box = [&](Slot slot, bool along_k, int x, int x_end) {
      const int matrix = tile.MatrixIn(params, slot);
      return along_k ? BoxAt(Cut::kNone, k, x, x_end, kBox, matrix)
                     : BoxAt(OperandCut(kAAlongK), x, k, tile.k_end, kBox, matrix);
    };
    pipeline.WaitUntilEmpty();
    ArriveAndExpect(pipeline.filled(), bytes);
    JG_UNROLL
    for (int i = 0; loads_b && i < kOwnOfB; ++i) {
      const int index = first_of_b + i;
      const int part = index < gate_boxes ? 0 : 1;
      (kSharesB ? BroadcastBox : LoadBox)(
          params.maps[MapIndex(t, t.b[0]) + part],
          box(kB, kBAlongK, tile.col + (index - part * gate_boxes) * kBox, n),
          pipeline.box(kWorkerGroups + index), pipeline.filled());
    }
    JG_UNROLL
    for (int i = 0; loads_a && i < kWorkerGroups; ++i) {
      LoadBox(params.maps[MapIndex(t, t.a)], box(kA, kAAlongK, tile.row + i * kBox, tile.row_end),
              pipeline.box(i), pipeline.filled());
    }
  }
}

// z or the residual follows the operands through the stages, so it arrives during the last steps.
template <int kCols>
JG_DEVICE void LoadInputs(const Params& params, Pipeline<kCols>& pipeline, const Tile& tile) {
  const Problem& problem = params.problem;
  const Tensors& t = problem.tensors;
  const bool of_z = problem.epilogue.derivative;
  const size_t first_map = of_z ? MapIndex(t, t.z[0]) : MapIndex(t, t.residual);
  const int matrix = of_z ? tile.MatrixIn(params, kZ) : tile.MatrixIn(params, kResidual);
  const int boxes = kWorkerGroups * problem.outputs();
  const int cols = PieceCols(problem.epilogue);
  for (int col = 0; col < kCols / problem.products(); col += cols, pipeline.Advance()) {
    pipeline.WaitUntilEmpty();
    ArriveAndExpect(pipeline.filled(), boxes * kBox * cols * kElementBytes);
    for (int i = 0; i < boxes; ++i) {
      const int row = tile.row + i % kWorkerGroups * kBox;
      LoadBox(params.maps[first_map + i / kWorkerGroups],
              BoxAt(Cut::kNone, tile.col + col, row, tile.row_end, kBox, matrix), pipeline.box(i),
              pipeline.filled());
    }
  }
}

template <int kCols, bool kAAlongK, bool kBAlongK, bool kIsFp8 = false>
JG_DEVICE void LoadTiles(const Params& params, Shared<kCols>& shared) {
  Pipeline<kCols> pipeline(shared);
  for (Tile tile = pipeline.ReadTile(); tile.task != Task::kStop; tile = pipeline.ReadTile()) {
    pipeline.AskForNextTile();
    if (kIsFp8) tile = InPairs(tile);
    tile.shares_b ? LoadOperands<kCols, kAAlongK, kBAlongK, true>(params, pipeline, tile)
                  : LoadOperands<kCols, kAAlongK, kBAlongK, false>(params, pipeline, tile);
    if (HasInputs(params.problem)) LoadInputs(params, pipeline, tile);
  }
}

template <int kCols, bool kIsFp8>
JG_DEVICE void Load(const Params& params, Shared<kCols>& shared) {
  if constexpr (kIsFp8) {
    LoadTiles<kCols, true, true, true>(params, shared);
  } else if (!params.a_along_k) {
    LoadTiles<kCols, false, false>(params, shared);
  } else if (params.b_along_k) {
    LoadTiles<kCols, true, true>(params, shared);
  } else {
    LoadTiles<kCols, true, false>(params, shared);
  }
}

}  // namespace jax_gemm::cuda::hopper
