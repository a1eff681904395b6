#include "cuda/grouped_kernels.h"

#include <type_traits>

#include "cuda/device/column_sum.h"
#include "cuda/device/fma_tile.h"
#include "cuda/device/group_index.h"
#include "cuda/device/tensor_core_tile.h"

namespace jax_gemm::cuda {
namespace {

// Stands in for a tile when another kernel computes the products.
struct NoTile {
  using Position = FourElements;
  static constexpr int kRows = 64;
  static constexpr int kBlocksPerSm = kGroupedBlocksPerSm;
  static JG_INLINE int Cols(const Problem& /*problem*/) { return 2048; }
};

template <typename Position>
JG_DEVICE void Zero(const Problem& problem, const Patch& patch) {
  const Tensors& t = problem.tensors;
  const int row_threads = patch.cols / Position::kWidth;
  for (int i = FreshThread(); i < patch.rows * row_threads; i += kBlockThreads) {
    const int col = i % row_threads * Position::kWidth;
    const Position at{problem.n.Advance(problem.m.Advance(patch.at, i / row_threads), col)};
    for (int part = 0; part < 2; ++part) {
      if (t.out[part].present) at.Store(t.out[part], {});
      if (t.aux[part].present) at.Store(t.aux[part], {});
    }
  }
}

// What a block works on. Like the tiling, it is kept in shared memory, which leaves the registers
// to the main loop.
struct Work {
  Patch patch;
  int64_t item;
  int64_t group;  // Negative for rows outside every group.
};

// Numbers the tiles of a problem, of which the blocks take every gridDim.x-th.
template <typename Tile>
class Tiling {
 public:
  JG_DEVICE void Set(const Problem& problem) {
    const int64_t groups = problem.groups.axis.size;
    const int64_t whole = CeilDiv(problem.m.size, Tile::kRows);
    col_tiles_ = CeilDiv(problem.n.size, Tile::Cols(problem));
    // With ragged m this is an upper bound: each group, and the rows before and after all of them,
    // may end in a partial tile.
    per_matrix_ =
        col_tiles_ *
        (problem.ragged == Ragged::kM ? whole + Min(groups, problem.m.size) + 2 : whole * groups);
    items_ = problem.batch.size() * per_matrix_;
  }

  // Moves `item` to the block's next tile that exists. All threads must call it.
  JG_DEVICE bool Find(const Problem& problem, GroupIndex& index, int64_t& item) const {
    if (problem.ragged == Ragged::kK) return item < items_;
    while (item < items_) {
      index.Build(problem, problem.batch.Offset(kSizes, item / per_matrix_), Tile::kRows);
      if (item % per_matrix_ < index.RowTiles(problem, Tile::kRows) * col_tiles_) return true;
      item += RoundUp(per_matrix_ - item % per_matrix_, gridDim.x);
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
             static_cast<int>(Min<int64_t>(problem.n.size - col, Tile::Cols(problem)))},
            item,
            rows.group};
  }

 private:
  int64_t col_tiles_;
  int64_t per_matrix_;
  int64_t items_;
};

// Calls visit(a, b, depth) for each stretch of K that a group sums over, with its offsets.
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
          steps.end - steps.begin);
  }
}

template <typename Tile>
JG_DEVICE void Compute(const Problem& problem, GroupIndex& index, const Work& work) {
  if (work.group < 0) return Zero<typename Tile::Position>(problem, work.patch);
  if constexpr (std::is_same_v<Tile, NoTile>) {
    if (problem.ragged == Ragged::kM) return;
    bool is_empty = true;
    ForEachRun(problem, index, work.patch.at, work.group,
               [&](int64_t, int64_t, int64_t) { is_empty = false; });
    if (is_empty) Zero<typename Tile::Position>(problem, work.patch);
  } else {
    Tile tile;
    ForEachRun(problem, index, work.patch.at, work.group, [&](int64_t a, int64_t b, int64_t depth) {
      tile.Accumulate(problem, work.patch, a, b, depth);
    });
    tile.Finish(problem, work.patch);
  }
}

template <typename Tile>
__global__ void __launch_bounds__(kBlockThreads, Tile::kBlocksPerSm)
    Grouped(const __grid_constant__ Problem problem) {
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

template <int kWidth>
__global__ void __launch_bounds__(kBlockThreads, 3)
    GroupedSum(const __grid_constant__ Problem problem) {
  __shared__ GroupIndex index;
  index.Reset();
  const bool of_a = problem.epilogue.sum_of == SumOf::kA;
  const Tensor& source = of_a ? problem.tensors.a : problem.tensors.b[0];
  const Axis& kept = of_a ? problem.m : problem.n;
  const int64_t k_stride = of_a ? problem.k.stride[kA] : problem.k.stride[kB];
  const int64_t groups = problem.groups.axis.size;
  const int64_t col_tiles = CeilDiv(kept.size, kSumColumns);
  const int64_t items = problem.batch.size() * groups * col_tiles;
  for (int64_t item = blockIdx.x; item < items; item += gridDim.x) {
    const int64_t batch = item / col_tiles / groups;
    if (!OwnsOperandSum(problem.batch, batch)) continue;
    const int64_t group = item / col_tiles % groups;
    const Offsets corner = problem.groups.axis.Advance(problem.batch.Advance({}, batch), group);
    ColumnSum<kWidth> sum(source, of_a ? kA : kB, kept, item % col_tiles * kSumColumns);
    ForEachRun(problem, index, corner, group, [&](int64_t a, int64_t b, int64_t depth) {
      sum.Add(of_a ? a : b, k_stride, depth);
    });
    sum.WriteTo(problem.tensors.sum[0], corner[kSum]);
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    FillTable(const __grid_constant__ TableParams params) {
  const Problem& problem = params.problem;
  const Tensors& t = problem.tensors;
  const CutlassTable table(params.table, problem.groups.axis.size);
  const bool ragged_m = problem.ragged == Ragged::kM;
  __shared__ GroupIndex index;
  index.Reset();
  index.Build(problem, 0, 1);
  index.ForEachInSlice(problem, Thread(), [&](const GroupRows& rows) {
    const int64_t g = rows.group;
    const int64_t size = rows.end - rows.begin;
    const Offsets at =
        problem.ragged_axis().Advance(problem.groups.axis.Advance({}, g), rows.begin);
    // CUTLASS leaves garbage where K is 0, so an empty group gets no rows in either mode.
    table.shapes[g] = {.m = static_cast<int32_t>(ragged_m || size == 0 ? size : problem.m.size),
                       .n = static_cast<int32_t>(problem.n.size),
                       .k = static_cast<int32_t>(ragged_m ? problem.k.size : size)};
    table.a[g] = t.a.At(at[kA]);
    table.b[g] = t.b[0].At(at[kB]);
    table.out[g] = t.out[0].At(at[kOut]);
    table.bias[g] = t.bias[0].present ? t.bias[0].At(at[kBias]) : nullptr;
    table.a_strides[g] = Max(problem.m.stride[kA], problem.k.stride[kA]);
    table.b_strides[g] = Max(problem.n.stride[kB], problem.k.stride[kB]);
    table.out_strides[g] = problem.m.stride[kOut];
    return true;
  });
}

template <int kRows>
const Kernel& TensorCoreKernel(const char* name) {
  using Tile = TensorCoreTile<kRows>;
  return Named<Problem, Grouped<Tile>>(name, Tile::kSharedBytes);
}

}  // namespace

const Kernel& GroupedTensorCoreKernel(int tile_rows) {
  if (tile_rows == kFewRows) return TensorCoreKernel<kFewRows>("grouped 16x128 tensor-core kernel");
  if (tile_rows == 64) return TensorCoreKernel<64>("grouped 64x128 tensor-core kernel");
  return TensorCoreKernel<128>("grouped 128x128 tensor-core kernel");
}

const Kernel& GroupedPlainKernel(int products) {
  return products == 2 ? Named<Problem, Grouped<FmaTile<2>>>("grouped plain kernel")
                       : Named<Problem, Grouped<FmaTile<1>>>("grouped plain kernel");
}

const Kernel& GroupedZeroKernel() { return Named<Problem, Grouped<NoTile>>("grouped zero kernel"); }

const Kernel& GroupedSumKernel(bool in_quads) {
  return in_quads ? Named<Problem, GroupedSum<4>>("grouped sum kernel")
                  : Named<Problem, GroupedSum<1>>("grouped sum kernel");
}

const Kernel& GroupedTableKernel() { return Named<TableParams, FillTable>("grouped table kernel"); }

}  // namespace jax_gemm::cuda
