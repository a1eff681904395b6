// The kernel that deals the slices of an encoded product's tiles to its blocks.
#pragma once

#include <cstdint>

#include "core/epilogue.h"
#include "cuda/device/tiling.h"
#include "cuda/kernels/encoded.h"

namespace jax_gemm::cuda {

// The steps of K that a block multiplies.
struct Slice {
  int64_t index;
  int64_t begin;
  int64_t end;
};

// That of the row so far below `corner`, which must lie in the first column.
JG_DEVICE RowNote& NoteOf(const SlicedProblem& problem, const Offsets& corner, int row) {
  const int64_t end = corner[kSum] + (row + 1) * problem.m.stride[kSum];
  return *reinterpret_cast<RowNote*>(problem.partials + end - SlicedProblem::kNoteWords);
}

// Of all the blocks that share some rows, one writes their notes.
JG_DEVICE bool WritesNotes(const SlicedProblem& problem, const Patch& patch, const Slice& slice) {
  return problem.slices > 1 && slice.index == 0 && patch.first_col == 0;
}

// Runs the epilogue on a tile's sums, or leaves them for the slice sum kernel. for_each<T>(visit)
// must call visit(row, col, gate or only part, up) for this thread's share, as floats or as quads.
template <typename ForEach>
JG_DEVICE void FinishFloatSums(const SlicedProblem& problem, const Patch& patch, const Slice& slice,
                               const ForEach& for_each) {
  if (problem.slices > 1) {
    for_each.template operator()<Quad>([&](int row, int col, Quad first, Quad second) {
      const int64_t at = patch.at[kSum] + row * problem.m.stride[kSum] + col;
      *reinterpret_cast<Quad*>(problem.Partials(slice.index, 0) + at) = first;
      if (problem.products() == 2) {
        *reinterpret_cast<Quad*>(problem.Partials(slice.index, 1) + at) = second;
      }
    });
  } else if (problem.in_quads) {
    for_each.template operator()<Quad>([&](int row, int col, Quad first, Quad second) {
      const FourElements at{problem.n.Advance(problem.m.Advance(patch.at, row), col)};
      ApplyEpilogue<RunMath<4>>(problem.epilogue, problem.tensors, at, {first, second});
    });
  } else {
    for_each.template operator()<float>([&](int row, int col, float first, float second) {
      const Element at{problem.n.Advance(problem.m.Advance(patch.at, row), col)};
      ApplyEpilogue<Math>(problem.epilogue, problem.tensors, at, {first, second});
    });
  }
}

// A step of decoding has one row of tiles, and is over in microseconds. It is spared the divisions
// of Tiling::At, for which the whole block would wait.
template <typename Tile>
JG_DEVICE Work FindWork(const Problem& problem, const Tiling<Tile>& tiling, const GroupIndex& index,
                        int64_t tile) {
  if (problem.ragged != Ragged::kNone || problem.batch.rank > 0 || problem.m.size > Tile::kRows) {
    return tiling.At(problem, index, tile);
  }
  const int64_t col = tile * Tile::Cols(problem);
  const auto cols = static_cast<int>(Min<int64_t>(problem.n.size - col, Tile::Cols(problem)));
  return {{problem.n.Advance({}, col), static_cast<int>(problem.m.size), cols, col}, tile, 0, 0};
}

template <typename Tile>
__global__ void __launch_bounds__(kBlockThreads, Tile::kBlocksPerSm)
    ForEachSlice(const __grid_constant__ typename Tile::Params problem) {
  __shared__ GroupIndex index;
  __shared__ Work work;
  __shared__ Slice slice;
  __shared__ Tiling<Tile> tiling;
  if (Thread() == 0) tiling.Set(problem);
  index.Reset();
  for (int64_t item = blockIdx.x; tiling.Find(problem, index, item, problem.slices);) {
    if (Thread() == 0) {
      work = FindWork(problem, tiling, index, item / problem.slices);
      work.item = item;
      slice.index = item % problem.slices;
      slice.begin = slice.index * problem.slice_depth;
      slice.end = Min(slice.begin + problem.slice_depth, problem.k.size);
    }
    __syncthreads();
    if (const int row = FreshThread();
        row < work.patch.rows && WritesNotes(problem, work.patch, slice)) {
      NoteOf(problem, work.patch.at, row).group = work.group;
    }
    if (work.group >= 0) {
      Tile::Run(problem, work.patch, slice);
    } else if (slice.index == 0 && problem.in_quads) {
      Zero<FourElements>(problem, work.patch);
    } else if (slice.index == 0) {
      Zero<Element>(problem, work.patch);
    }
    item = work.item + gridDim.x;
    __syncthreads();
  }
}

}  // namespace jax_gemm::cuda
