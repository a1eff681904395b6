// A block's shared memory, and how its warps hand the parts of it to each other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/hopper/schedule.h"
#include "cuda/intrinsics/sm90.h"

namespace jax_gemm::cuda::hopper {

inline constexpr int kGroupThreads = 128;
inline constexpr int kWorkerGroups = kTileRows / kBox;
inline constexpr int kWorkerWarps = kTileRows / kWarpRows;
inline constexpr int kGatherWarps = 2;
inline constexpr int kGatherThreads = kGatherWarps * kWarpThreads;
inline constexpr int kBoxBytes = kBox * kBox * kElementBytes;

// For one warp's results on their way out.
inline constexpr int kOutboxBytes = 4 << 10;

template <int kCols>
struct Shared {
  // A stage holds a step of a and of b, or one piece of what the epilogue reads.
  static constexpr int kBoxes = (kTileRows + kCols) / kBox;
  static constexpr int kStages = (192 << 10) / (kBoxes * kBoxBytes);

  std::byte stages[kStages][kBoxes][kBoxBytes];
  std::byte outboxes[kWorkerWarps][kOutboxBytes];
  uint64_t filled[kStages];
  uint64_t emptied[kStages];  // By the workers of both blocks, since either may write to both.
  uint64_t tile_given;
  uint64_t tile_taken;  // Only that of the first block is used.
  Tile tile;
  GroupIndex index;

  JG_DEVICE void InitBarriers(bool gathers) {
    for (int i = 0; i < kStages; ++i) {
      InitBarrier(filled[i], 1 + (gathers ? kGatherThreads : 0));
      InitBarrier(emptied[i], kCluster * kWorkerWarps);
    }
    InitBarrier(tile_given, 1);
    InitBarrier(tile_taken, kCluster * (kWorkerWarps + 1 + (gathers ? kGatherWarps : 0)));
    FenceForCopies();
  }
};

JG_DEVICE int Rank() { return static_cast<int>(blockIdx.x % kCluster); }
JG_DEVICE int Lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }

// One warp's place in the ring of stages and in the sequence of tiles.
template <int kCols>
class Pipeline {
 public:
  JG_DEVICE explicit Pipeline(Shared<kCols>& shared) : shared_(shared) {}

  JG_DEVICE Tile ReadTile() {
    WaitForPublished(shared_.tile_given, tile_parity_);
    tile_parity_ ^= 1;
    return shared_.tile;
  }

  // Once for each warp.
  JG_DEVICE void AskForNextTile() const { Arrive(shared_.tile_taken, 0); }

  JG_DEVICE int stage() const { return stage_; }
  JG_DEVICE std::byte* box(int i) const { return shared_.stages[stage_][i]; }
  JG_DEVICE uint64_t& filled() const { return shared_.filled[stage_]; }

  // In the first round every stage is empty already.
  JG_DEVICE void WaitUntilEmpty() const { Wait(shared_.emptied[stage_], parity_ ^ 1); }
  JG_DEVICE void WaitUntilFilled() const { Wait(filled(), parity_); }

  JG_DEVICE void Release(int stage) const {
    if (Lane() < kCluster) Arrive(shared_.emptied[stage], Lane());
  }

  JG_DEVICE void Advance() {
    if (++stage_ < Shared<kCols>::kStages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  // Releases a stage that the warp has read with its own instructions, or does not need.
  JG_DEVICE void Leave() {
    SyncWarp();
    Release(stage_);
    Advance();
  }

 private:
  Shared<kCols>& shared_;
  int stage_ = 0;
  int parity_ = 0;
  int tile_parity_ = 0;
};

// How wgmma finds the i-th 32 bytes of K in consecutive boxes.
template <bool kAlongK>
JG_DEVICE uint64_t Describe(const std::byte* boxes, int i) {
  constexpr int kLineBytes = kBox * kElementBytes;
  constexpr uint64_t kLayout = uint64_t{kBoxBytes / 16} << 16 |       // To the next 64 lanes.
                               uint64_t{8 * kLineBytes / 16} << 32 |  // To the next 8 lines.
                               uint64_t{1} << 62;                     // The 128-byte swizzle.
  const uint32_t first = SharedAddress(boxes) % (1 << 18) / 16;
  return kLayout | (first + i * (kAlongK ? kElementBytes : kLineBytes));
}

// Whether each tile's steps of K are followed by a stage for each piece of the epilogue.
JG_INLINE bool HasInputs(const Problem& problem) {
  return problem.epilogue.derivative || problem.tensors.residual.present;
}

}  // namespace jax_gemm::cuda::hopper
