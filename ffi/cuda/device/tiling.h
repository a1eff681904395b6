// The kernel that deals a problem's tiles to its blocks, with groups or without.
#pragma once

#include <cstdint>

#include "cuda/device/element.h"
#include "cuda/device/group_index.h"
#include "cuda/kernels/grouped.h"

namespace jax_gemm::cuda {

template <typename Position>
JG_DEVICE void Zero(const Problem& problem, const Patch& patch) {
  const Tensors& t = problem.tensors;
  const int row_threads = patch.cols / Position::kWidth;
  for (int i = FreshThread(); i < patch.rows * row_threads; i += kBlockThreads) {
    const int col = i % row_threads * Position::kWidth;
    const Position at{problem.n.Advance(problem.m.Advance(patch.at, i / row_threads), col)};
    for (int part = 0; part < 2; ++part) {
      if (t.out[part].present) at.Clear(t.out[part]);
      if (t.aux[part].present) at.Clear(t.aux[part]);
    }
  }
}

// What a block works on. Like the tiling, it is kept in shared memory, which leaves the registers
// to the main loop.
struct Work {
  Patch patch;
  int64_t item;
  int64_t group;  // Negative for rows outside every group.
  int64_t row;
};

// Numbers the tiles of a problem, of which the blocks take every gridDim.x-th.
template <typename Tile>
class Tiling {
 public:
  JG_DEVICE void Set(const Problem& problem) {
    const int64_t groups = problem.ragged == Ragged::kNone ? 1 : problem.groups.axis.size;
    const int64_t whole = CeilDiv(problem.m.size, Tile::kRows);
    col_tiles_ = CeilDiv(problem.n.size, Tile::Cols(problem));
    // With ragged m this is an upper bound: each group, and the rows before and after all of them,
    // may end in a partial tile.
    per_matrix_ =
        col_tiles_ *
        (problem.ragged == Ragged::kM ? whole + Min(groups, problem.m.size) + 2 : whole * groups);
    items_ = problem.batch.size() * per_matrix_;
  }

  // Moves `item` to the block's next tile that exists. All threads must call it. If each tile is
  // cut into slices, the items count those.
  JG_DEVICE bool Find(const Problem& problem, GroupIndex& index, int64_t& item,
                      int64_t slices = 1) const {
    if (problem.ragged != Ragged::kM) return item < items_ * slices;
    while (item < items_ * slices) {
      index.Build(problem, problem.batch.Offset(kSizes, item / slices / per_matrix_), Tile::kRows);
      const int64_t in_matrix = item % (per_matrix_ * slices);
      if (in_matrix < index.RowTiles(problem, Tile::kRows) * col_tiles_ * slices) return true;
      item += RoundUp(per_matrix_ * slices - in_matrix, gridDim.x);
    }
    return false;
  }

  JG_DEVICE Work At(const Problem& problem, const GroupIndex& index, int64_t item) const {
    const bool ragged_m = problem.ragged == Ragged::kM;
    const Offsets matrix = problem.batch.Advance({}, item / per_matrix_);
    const int64_t row_tiles =
        ragged_m ? index.RowTiles(problem, Tile::kRows) : CeilDiv(problem.m.size, Tile::kRows);
    const int64_t group = item % per_matrix_ / (row_tiles * col_tiles_);
    const int64_t tile = item % per_matrix_ % (row_tiles * col_tiles_);
    const auto [row_tile, col_tile] = InBands<8>(tile, row_tiles, col_tiles_);
    const int64_t col = col_tile * Tile::Cols(problem);

    const GroupRows rows = ragged_m ? index.RowsOfTile(problem, row_tile, Tile::kRows)
                                    : GroupRows{group, row_tile * Tile::kRows, problem.m.size};
    const Offsets corner = problem.n.Advance(problem.m.Advance(matrix, rows.begin), col);
    return {{problem.groups.axis.Advance(corner, Max<int64_t>(rows.group, 0)),
             static_cast<int>(Min<int64_t>(rows.end - rows.begin, Tile::kRows)),
             static_cast<int>(Min<int64_t>(problem.n.size - col, Tile::Cols(problem))), col},
            item,
            rows.group,
            rows.begin};
  }

 private:
  int64_t col_tiles_;
  int64_t per_matrix_;
  int64_t items_;
};

// Calls visit(a, b, depth, entry) for each stretch of K that a group sums over, with its offsets.
// The entry is that of its first step, for an index along a ragged K.
template <typename Visit>
JG_DEVICE void ForEachRun(const Problem& problem, GroupIndex& index, const Offsets& corner,
                          const int64_t& group, const Visit& visit) {
  for (int64_t i = 0; i < problem.outer_k.size(); ++i) {
    const auto at = [&](Slot slot) { return corner[slot] + problem.outer_k.Offset(slot, i); };
    GroupRows steps{group, 0, problem.k.size};
    if (problem.ragged == Ragged::kK) {
      index.Build(problem, at(kSizes), 1);
      steps = index.Group(problem, group);
    }
    if (steps.end == steps.begin) continue;
    visit(at(kA) + steps.begin * problem.k.stride[kA], at(kB) + steps.begin * problem.k.stride[kB],
          steps.end - steps.begin, problem.EntryOf(at(kSizes), steps.begin));
  }
}

template <typename Tile>
JG_DEVICE void Compute(const Problem& problem, GroupIndex& index, const Work& work) {
  if (work.group < 0) return Zero<typename Tile::Position>(problem, work.patch);
  if constexpr (requires { Tile::Run(problem, work.patch); }) {
    Tile::Run(problem, work.patch);
  } else {
    Tile tile;
    const auto accumulate = [&](int64_t a, int64_t b, int64_t depth, int64_t entry) {
      if (problem.ragged == Ragged::kM) entry = problem.EntryOf(work.patch.at[kSizes], work.row);
      tile.Accumulate(problem, work.patch, a, b, depth, entry);
    };
    ForEachRun(problem, index, work.patch.at, work.group, accumulate);
    tile.Finish(problem, work.patch);
  }
}

template <typename Tile>
__global__ void __launch_bounds__(kBlockThreads, Tile::kBlocksPerSm)
    ForEachTile(const __grid_constant__ Problem problem) {
  __shared__ GroupIndex index;
  __shared__ Work work;
  __shared__ Tiling<Tile> tiling;
  if (Thread() == 0) tiling.Set(problem);
  index.Reset();
  for (int64_t item = blockIdx.x; tiling.Find(problem, index, item);) {
    if (Thread() == 0) work = tiling.At(problem, index, item);
    __syncthreads();
    Compute<Tile>(problem, index, work);
    item = work.item + gridDim.x;
    __syncthreads();
  }
}

}  // namespace jax_gemm::cuda
