// Deals the tiles of a problem to the clusters, two at a time.
#pragma once

#include <cstdint>

#include "cuda/device/group_index.h"
#include "cuda/hopper/params.h"

namespace jax_gemm::cuda::hopper {

// NOLINTNEXTLINE(performance-enum-size): a whole word stays in a register.
enum class Task : int32_t {
  kStop,
  kMultiply,
  kZero,  // For rows that belong to no group.
};

// One block's work. The two tiles of a cluster always have the same steps of K.
struct alignas(16) Tile {
  int32_t matrix;
  int32_t row;
  int32_t row_end;
  int32_t col;
  int32_t k_begin;
  int32_t k_end;
  bool shares_b;  // Each block then loads half of b, for both.
  Task task;

  JG_INLINE int steps() const { return CeilDiv(k_end - k_begin, kBox); }
  JG_INLINE int MatrixIn(const Params& params, Slot slot) const {
    return params.matrices.stride[slot] == 0 ? 0 : matrix;
  }
};

class Schedule {
 public:
  // `cols` are those of the result in a tile.
  JG_DEVICE Schedule(const Params& params, const GroupIndex& index, int cols)
      : problem_(params.problem),
        index_(index),
        cols_(cols),
        row_tiles_(static_cast<int>(problem_.ragged == Ragged::kM
                                        ? index.RowTiles(problem_, kTileRows)
                                        : CeilDiv(problem_.m.size, kTileRows))),
        col_tiles_(CeilDiv(static_cast<int>(problem_.n.size), cols)),
        per_matrix_(CeilDiv(row_tiles_ * col_tiles_, kCluster)),
        items_(per_matrix_ *
               (problem_.ragged == Ragged::kM ? 1 : static_cast<int>(params.matrices.size))) {}

  JG_DEVICE int items() const { return items_; }

  JG_DEVICE void Get(int item, Tile& first, Tile& second) const {
    const int matrix = item / per_matrix_;
    const int number = item % per_matrix_ * kCluster;
    first = At(matrix, number);
    second = At(matrix, Min(number + 1, row_tiles_ * col_tiles_ - 1));
    if (number + 1 == row_tiles_ * col_tiles_) second.row_end = second.row;

    // A tile of zeros follows its partner through K, or makes no step at all.
    if (first.task == Task::kZero) first.matrix = second.matrix;
    if (second.task == Task::kZero) second.matrix = first.matrix;
    first.shares_b = second.shares_b = first.matrix == second.matrix && first.col == second.col;
    const bool multiplies = first.task == Task::kMultiply || second.task == Task::kMultiply;
    GroupRows steps{matrix, 0, multiplies ? problem_.k.size : 0};
    if (problem_.ragged == Ragged::kK) steps = index_.Group(problem_, matrix);
    first.k_begin = second.k_begin = static_cast<int>(steps.begin);
    first.k_end = second.k_end = static_cast<int>(steps.end);
  }

 private:
  // Tiles that run together then cover a square of the result, of which the L2 holds the operands.
  static constexpr int kBand = 16;

  JG_DEVICE Tile At(int matrix, int number) const {
    const auto [row_tile, col_tile] = InBands<kBand>(number, row_tiles_, col_tiles_);
    const GroupRows rows = problem_.ragged == Ragged::kM
                               ? index_.RowsOfTile(problem_, row_tile, kTileRows)
                               : GroupRows{matrix, int64_t{row_tile} * kTileRows, problem_.m.size};
    Tile tile{};
    tile.matrix = Max(static_cast<int>(rows.group), 0);
    tile.row = static_cast<int>(rows.begin);
    tile.row_end = static_cast<int>(rows.end);
    tile.col = col_tile * cols_;
    tile.task = rows.group < 0 ? Task::kZero : Task::kMultiply;
    return tile;
  }

  const Problem& problem_;
  const GroupIndex& index_;
  int cols_;
  int row_tiles_;
  int col_tiles_;
  int per_matrix_;
  int items_;
};

}  // namespace jax_gemm::cuda::hopper
