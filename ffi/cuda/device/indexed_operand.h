// Fills the stages of a StagedOperand with the lines that an index names.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cuda/device/staged_operand.h"

namespace jax_gemm::cuda {

// Each thread copies the same chunks as in StagedOperand. Lines along K are rows, which stay the
// same for the whole tile. Other lines are steps, and each stage has its own.
template <typename Staged>
class IndexedOperand {
 public:
  // `data` leads to the tile's corner in line 0, and `entry` is that of the tile's first line.
  // Values of x from `inside` on are not read.
  JG_DEVICE IndexedOperand(int thread, const LineIndex& index, int64_t entry, const std::byte* data,
                           int inside)
      : index_(index),
        data_(data + ptrdiff_t{Chunk(thread)} * kChunkBytes),
        entry_(entry + FirstLine(thread)),
        is_inside_(Chunk(thread) * Staged::kChunkSize < inside) {
    if constexpr (Staged::kIsAlongK) ReadLines(inside - FirstLine(thread));
  }

  JG_DEVICE void CopyNext(int thread, std::byte* stage, int depth) {
    if constexpr (!Staged::kIsAlongK) ReadLines(is_inside_ ? depth - FirstLine(thread) : 0);
    const bool has_steps = !Staged::kIsAlongK || Chunk(thread) * Staged::kChunkSize < depth;
    const int line_bytes = static_cast<int>(index_.stride) * Staged::kSize;
    std::byte* to = stage + Staged::Place(FirstLine(thread), Chunk(thread));
    JG_UNROLL
    for (const int kept : lines_) {
      // Otherwise the compiler keeps an address for each line, in twice as many registers.
      const int line = Staged::kIsAlongK ? Fresh(kept) : kept;
      CopyAsync(to, data_ + int64_t{line} * line_bytes, has_steps && line >= 0);
      to += ptrdiff_t{kBlockThreads} * kChunkBytes;
    }
    if constexpr (Staged::kIsAlongK) {
      data_ += kStageDepthBytes;
    } else {
      entry_ += Staged::kDepth;
    }
  }

 private:
  static constexpr int kPasses = Staged::kLines / Staged::kPassLines;
  static_assert(kPasses > 0);

  static JG_DEVICE int FirstLine(int thread) { return thread / Staged::kLineChunks; }
  static JG_DEVICE int Chunk(int thread) { return thread % Staged::kLineChunks; }

  // Only the next `count` entries belong to the tile.
  JG_DEVICE void ReadLines(int count) {
    JG_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int ahead = pass * Staged::kPassLines;
      lines_[pass] = ahead < count ? index_.Line(entry_ + ahead) : -1;
    }
  }

  const LineIndex& index_;
  const std::byte* data_;
  int64_t entry_;
  bool is_inside_;
  int lines_[kPasses] = {};  // -1 stands for zeros.
};

}  // namespace jax_gemm::cuda
