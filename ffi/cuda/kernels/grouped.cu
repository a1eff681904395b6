#include "cuda/kernels/grouped.h"

#include "cuda/device/column_sum.h"
#include "cuda/device/fma_tile.h"
#include "cuda/device/tensor_core_tile.h"
#include "cuda/device/tiling.h"

namespace jax_gemm::cuda {
namespace {

template <int kWidth>
__global__ void __launch_bounds__(kBlockThreads, 3)
    GroupedSum(const __grid_constant__ GroupedSumParams params) {
  const Problem& problem = params.problem;
  __shared__ GroupIndex index;
  // The loop over the lines needs all the registers.
  __shared__ int64_t slice;
  __shared__ int64_t sum_at;
  index.Reset();
  const bool of_a = problem.epilogue.sum_of == SumOf::kA;
  const Tensor& source = of_a ? problem.tensors.a : problem.tensors.b[0];
  const Axis& kept = of_a ? problem.m : problem.n;
  const int64_t k_stride = of_a ? problem.k.stride[kA] : problem.k.stride[kB];
  const int64_t groups = problem.groups.axis.size;
  const int64_t col_tiles = CeilDiv(kept.size, kSumColumns);
  const int64_t per_group = params.slices * col_tiles;
  const int64_t items = problem.batch.size() * groups * per_group;
  for (int64_t item = blockIdx.x; item < items; item += gridDim.x) {
    const int64_t batch = item / per_group / groups;
    if (!OwnsOperandSum(problem.batch, batch)) continue;
    const int64_t group = item / per_group % groups;
    const Offsets corner = problem.groups.axis.Advance(problem.batch.Advance({}, batch), group);
    if (Thread() == 0) {
      slice = item % per_group / col_tiles;
      sum_at = corner[kSum] + slice * params.slice_stride;
    }
    __syncthreads();
    ColumnSum<kWidth> sum(source, of_a ? kA : kB, kept, item % col_tiles * kSumColumns);
    ForEachRun(problem, index, corner, group,
               [&](int64_t a, int64_t b, int64_t depth, int64_t /*entry*/) {
                 const int64_t first = depth * slice / params.slices;
                 const int64_t end = depth * (slice + 1) / params.slices;
                 sum.Add((of_a ? a : b) + first * k_stride, k_stride, end - first);
               });
    sum.WriteTo(params.sum, sum_at);
  }
}

template <int kRows>
const Kernel& TensorCoreKernel(const char* name) {
  using Tile = TensorCoreTile<kRows>;
  return Named<Problem, ForEachTile<Tile>>(name, Tile::kSharedBytes);
}

}  // namespace

const Kernel& GroupedTensorCoreKernel(int tile_rows) {
  if (tile_rows == kFewRows) return TensorCoreKernel<kFewRows>("grouped 16x128 tensor-core kernel");
  if (tile_rows == 64) return TensorCoreKernel<64>("grouped 64x128 tensor-core kernel");
  return TensorCoreKernel<128>("grouped 128x128 tensor-core kernel");
}

const Kernel& IndexedTensorCoreKernel() {
  using Tile = TensorCoreTile<128, true>;
  return Named<Problem, ForEachTile<Tile>>("indexed 128x128 tensor-core kernel",
                                           Tile::kSharedBytes);
}

const Kernel& GroupedPlainKernel(const Problem& problem) {
  constexpr const char* kName = "grouped plain kernel";
  return problem.products() == 2 ? Named<Problem, ForEachTile<FmaTile<2>>>(kName)
                                 : Named<Problem, ForEachTile<FmaTile<1>>>(kName);
}

const Kernel& WideTiledKernel(const Problem& problem) {
  return WithWideType(problem.tensors.a.dtype, []<typename T>(T) -> const Kernel& {
    return Named<Problem, ForEachTile<FmaTile<1, T>>>("wide tiled kernel");
  });
}

const Kernel& GroupedSumKernel(bool in_quads) {
  return in_quads ? Named<GroupedSumParams, GroupedSum<4>>("grouped sum kernel")
                  : Named<GroupedSumParams, GroupedSum<1>>("grouped sum kernel");
}

}  // namespace jax_gemm::cuda
