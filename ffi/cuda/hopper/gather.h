// The two warps that read an operand through its index, which the copy engine cannot do.
//
// They write what its boxes would hold: lines of 128 bytes, whose chunks are swizzled by the line's
// number. Each thread has the same chunk of every eighth line, and so the same place in each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/hopper/pipeline.h"
#include "cuda/kernels/layout.h"

namespace jax_gemm::cuda::hopper {

template <int kCols>
class Gatherer {
 public:
  // `thread` counts within the two warps.
  JG_DEVICE Gatherer(const Params& params, Shared<kCols>& shared, int thread)
      : problem_(params.problem),
        pipeline_(shared),
        first_line_(thread / kLineChunks),
        along_(thread % kLineChunks * kChunkElements),
        place_(first_line_ * kLineBytes + (thread % kLineChunks ^ first_line_) * kChunkBytes) {}

  JG_DEVICE void Run() {
    for (Tile tile = pipeline_.ReadTile(); tile.task != Task::kStop; tile = pipeline_.ReadTile()) {
      SyncWarp();
      if (Lane() == 0) pipeline_.AskForNextTile();
      problem_.ragged == Ragged::kM ? GatherRows(tile) : GatherSteps(tile);
    }
  }

 private:
  static constexpr int kLineBytes = kBox * kElementBytes;
  static constexpr int kLineChunks = kLineBytes / kChunkBytes;
  static constexpr int kChunkElements = kChunkBytes / kElementBytes;
  static constexpr int kPassLines = kGatherThreads / kLineChunks;
  static constexpr int kZeros = -1;  // In the place of a line's number.
  static_assert(kPassLines == 8, "the swizzle repeats after eight lines");

  // Copies this thread's chunk of each line. `data` leads to that chunk in line 0 of the operand.
  template <int kCount>
  JG_DEVICE void Copy(std::byte* box, const std::byte* data, const int (&lines)[kCount],
                      bool is_inside) const {
    const int line_bytes = static_cast<int>(problem_.index.stride) * kElementBytes;
    JG_UNROLL
    for (int i = 0; i < kCount; ++i) {
      // Otherwise the compiler keeps an address for each line, in twice as many registers.
      const int line = Fresh(lines[i]);
      CopyAsync(box + place_ + ptrdiff_t{i} * kPassLines * kLineBytes,
                data + int64_t{line} * line_bytes, is_inside && line != kZeros);
    }
  }

  // With a ragged M, the lines are the rows of a, and stay the same for the whole tile.
  JG_DEVICE void GatherRows(const Tile& tile) {
    int lines[kTileRows / kPassLines];
    JG_UNROLL
    for (int i = 0; i < kTileRows / kPassLines; ++i) {
      const int row = tile.row + first_line_ + i * kPassLines;
      const bool is_read = row < tile.row_end && tile.task == Task::kMultiply;
      lines[i] = is_read ? problem_.index.Line(row) : kZeros;
    }
    JG_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += kBox, pipeline_.Advance()) {
      pipeline_.WaitUntilEmpty();
      const std::byte* data = problem_.tensors.a.data + int64_t{k + along_} * kElementBytes;
      Copy(pipeline_.box(0), data, lines, k + along_ < tile.k_end);
      ArriveAfterCopies(pipeline_.filled());
    }
  }

  // The lines of the box from step k on. As with Cut::kFront, a partial box begins with its zeros.
  JG_DEVICE void ReadSteps(int k, int k_end, int (&lines)[kBox / kPassLines]) const {
    JG_UNROLL
    for (int i = 0; i < kBox / kPassLines; ++i) {
      const int step = Min(k, k_end - kBox) + first_line_ + i * kPassLines;
      lines[i] = step >= k ? problem_.index.Line(step) : kZeros;
    }
  }

  // With a ragged K, the lines are the steps of a or of b.
  JG_DEVICE void GatherSteps(const Tile& tile) {
    const bool of_a = problem_.index.Serves(kA);
    const int first = (of_a ? tile.row : tile.col) + along_;
    const int end = of_a ? tile.row_end : static_cast<int>(problem_.n.size);
    const int boxes = of_a ? kWorkerGroups : kCols / kBox;
    const Tensor& operand = of_a ? problem_.tensors.a : problem_.tensors.b[0];
    int lines[kBox / kPassLines];
    ReadSteps(tile.k_begin, tile.k_end, lines);
    JG_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += kBox, pipeline_.Advance()) {
      pipeline_.WaitUntilEmpty();
      JG_NO_UNROLL
      for (int box = 0; box < boxes; ++box) {
        const int x = first + box * kBox;
        Copy(pipeline_.box((of_a ? 0 : kWorkerGroups) + box),
             operand.data + int64_t{x} * kElementBytes, lines, x < end);
      }
      ArriveAfterCopies(pipeline_.filled());
      // These loads are under way while the thread waits for the next stage.
      ReadSteps(k + kBox, tile.k_end, lines);
    }
  }

  const Problem& problem_;
  Pipeline<kCols> pipeline_;
  int first_line_;
  int along_;  // The first element of its chunk.
  int place_;  // Of that chunk in a box's first eight lines.
};

}  // namespace jax_gemm::cuda::hopper
