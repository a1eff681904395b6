// Our kernel for sm_90a. Its blocks stay until no tile is left, in clusters of two.
//
// In each block one thread drives the copy engine, and two groups of four warps multiply and finish
// 64 rows each. One more thread, in the cluster's first block, finds the next tiles meanwhile.
// If an operand has an index, the last two warps copy that one.
#include "cuda/hopper/finish.h"
#include "cuda/hopper/fp8.h"
#include "cuda/hopper/gather.h"
#include "cuda/hopper/load.h"
#include "cuda/hopper/pipeline.h"

namespace jax_gemm::cuda::hopper {
namespace {

constexpr int kThreads = (kWorkerGroups + 1) * kGroupThreads;

// They add up to the 168 a thread with which three warp groups start.
constexpr int kWorkerRegisters = 224;
constexpr int kHelperRegisters = 56;

template <int kCols>
JG_DEVICE void DealTiles(const Params& params, Shared<kCols>& shared) {
  const Schedule schedule(params, shared.index, kCols / params.problem.products());
  const int clusters = static_cast<int>(gridDim.x / kCluster);
  int item = static_cast<int>(blockIdx.x / kCluster);
  for (int parity = 0;; parity ^= 1) {
    Tile first{};
    Tile second{};
    if (item < schedule.items()) schedule.Get(item, first, second);
    shared.tile = first;
    *InBlock(&shared.tile, 1) = second;
    for (int rank = 0; rank < kCluster; ++rank) Publish(shared.tile_given, rank);
    if (item >= schedule.items()) return;
    Wait(shared.tile_taken, parity);
    item = clusters + (params.counter == nullptr ? item : Draw(params.counter));
  }
}

// One step's products are always under way while the next one's start.
template <DType kType, int kCols, bool kAAlongK, bool kBAlongK>
JG_DEVICE void Multiply(Pipeline<kCols>& pipeline, int group, int steps, float (&sum)[kCols / 2]) {
  JG_UNROLL
  for (float& value : sum) Pin(value);
  int previous = -1;
  JG_NO_UNROLL
  do {
    pipeline.WaitUntilFilled();
    BeginProducts();
    JG_UNROLL
    for (int i = 0; i < kBox / 16; ++i) {
      StartProduct<kType, kCols, kAAlongK, kBAlongK>(
          sum, Describe<kAAlongK>(pipeline.box(group), i),
          Describe<kBAlongK>(pipeline.box(kWorkerGroups), i));
    }
    CommitProducts();
    WaitForProducts<1>();
    if (previous >= 0) pipeline.Release(previous);
    previous = pipeline.stage();
    pipeline.Advance();
  } while (--steps > 0);
  WaitForProducts<0>();
  pipeline.Release(previous);
  JG_UNROLL
  for (float& value : sum) Pin(value);
}

template <DType kType, int kCols>
JG_DEVICE void MultiplyAs(const Params& params, Pipeline<kCols>& pipeline, int group, int steps,
                          float (&sum)[kCols / 2]) {
  if (!params.a_along_k) {
    Multiply<kType, kCols, false, false>(pipeline, group, steps, sum);
  } else if (params.b_along_k) {
    Multiply<kType, kCols, true, true>(pipeline, group, steps, sum);
  } else {
    Multiply<kType, kCols, true, false>(pipeline, group, steps, sum);
  }
}

JG_DEVICE void PrefetchBias(const Params& params, const Tile& tile) {
  const int col = tile.col + Lane() * (kWideCols / kWarpThreads);
  JG_UNROLL
  for (const Tensor& bias : params.problem.tensors.bias) {
    if (!bias.present || col >= params.problem.n.size) continue;
    Prefetch(bias.At(tile.matrix * params.matrices.stride[kBias] + col));
  }
}

template <int kCols, bool kIsFp8>
JG_DEVICE void Work(const Params& params, Shared<kCols>& shared, int warp) {
  const int group = warp / (kGroupThreads / kWarpThreads);
  Pipeline<kCols> pipeline(shared);
  int outbox_at = 0;
  for (Tile tile = pipeline.ReadTile(); tile.task != Task::kStop; tile = pipeline.ReadTile()) {
    SyncWarp();
    if (Lane() == 0) pipeline.AskForNextTile();
    float sum[kCols / 2] = {};
    const int steps = Uniform((kIsFp8 ? InPairs(tile) : tile).steps());
    if (Uniform(steps == 0 || tile.task == Task::kZero ||
                tile.row + group * kBox >= tile.row_end) != 0) {
      for (int step = 0; step < steps; ++step, pipeline.Leave()) pipeline.WaitUntilFilled();
    } else {
      PrefetchBias(params, tile);
      if constexpr (kIsFp8) {
        MultiplyFp8(params, pipeline, tile, warp, sum);
      } else {
        params.problem.tensors.a.dtype == DType::kBF16
            ? MultiplyAs<DType::kBF16>(params, pipeline, group, steps, sum)
            : MultiplyAs<DType::kF16>(params, pipeline, group, steps, sum);
      }
    }
    if (PieceCols(params.problem.epilogue) == kSmallPiece) {
      Finisher<kCols, kSmallPiece>(params, shared, pipeline, tile, warp, outbox_at).Finish(sum);
    } else {
      Finisher<kCols, kLargePiece>(params, shared, pipeline, tile, warp, outbox_at).Finish(sum);
    }
  }
  if (IsLeader()) WaitForStores<0>();
}

template <int kCols, bool kIsFp8>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    Wgmma(const __grid_constant__ Params params) {
  auto& shared = *reinterpret_cast<Shared<kCols>*>(DynamicShared());
  const bool gathers = !kIsFp8 && params.problem.index.present();
  if (threadIdx.x == 0) shared.InitBarriers(gathers);
  if (params.problem.ragged != Ragged::kNone && Rank() == 0) {
    shared.index.Reset();
    shared.index.Build(params.problem, 0, kTileRows);
  }
  SyncCluster();
  const int warp = Uniform(static_cast<int>(threadIdx.x / kWarpThreads));
  if (warp < kWorkerWarps) {
    TakeRegisters<kWorkerRegisters>();
    Work<kCols, kIsFp8>(params, shared, warp);
  } else {
    GiveUpRegisters<kHelperRegisters>();
    constexpr int kFirstGatherer = kThreads - kGatherThreads;
    if (gathers && warp >= kFirstGatherer / kWarpThreads) {
      Gatherer<kCols>(params, shared, static_cast<int>(threadIdx.x) - kFirstGatherer).Run();
    } else if (IsLeader()) {
      if (warp == kWorkerWarps) Load<kCols, kIsFp8>(params, shared);
      if (warp == kWorkerWarps + 1 && Rank() == 0) DealTiles(params, shared);
    }
  }
  // Neither block may end while the other can still reach into its shared memory.
  SyncWarp();
  SyncCluster();
}

template <int kCols, bool kIsFp8 = false>
const Kernel& WgmmaKernel(const char* name) {
  static_assert(sizeof(Shared<kCols>) <= 227 << 10);
  return Named<Params, Wgmma<kCols, kIsFp8>>(name, sizeof(Shared<kCols>), kThreads, kCluster);
}

}  // namespace

const Kernel& KernelFor(DType operands, int tile_cols) {
  if (IsFp8(operands)) return WgmmaKernel<kNarrowCols, true>("128x128 fp8 wgmma kernel");
  return tile_cols == kWideCols ? WgmmaKernel<kWideCols>("128x256 wgmma kernel")
                                : WgmmaKernel<kNarrowCols>("128x128 wgmma kernel");
}

}  // namespace jax_gemm::cuda::hopper
