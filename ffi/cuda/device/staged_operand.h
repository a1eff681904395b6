// One operand's way from global memory, through a stage in shared memory, into mma fragments.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/device/runtime.h"
#include "cuda/intrinsics/sm80.h"
#include "cuda/kernels/grouped.h"

namespace jax_gemm::cuda {

// A stage is this deep, and an mma a quarter of it.
inline constexpr int kStageDepthBytes = 128;
inline constexpr int kMmaDepthBytes = 32;

// kExtent rows of a or columns of b, both called x here. The two halves of x have addresses of
// their own, so that a gated tile can hold gate in one and up in the other.
//
// A stage keeps the layout of global memory: a sequence of lines, which run along K if kAlongK and
// along x otherwise. Within a line the 16-byte chunks are permuted, so that no read of a fragment
// meets a bank twice.
template <DType kType, int kExtent, bool kAlongK>
class StagedOperand {
 public:
  static constexpr int kSize = static_cast<int>(SizeOf(kType));
  static constexpr int kDepth = kStageDepthBytes / kSize;
  static constexpr int kHalf = kExtent / 2;
  static constexpr bool kIsAlongK = kAlongK;

  struct Half {
    const std::byte* data;
    int inside;  // Values of x beyond this are not read.
  };

  // `stride` is that of the lines, in elements. Each thread copies one chunk of every kPassLines-th
  // line, so it needs one address per half that it meets.
  JG_DEVICE StagedOperand(int thread, Half lower, Half upper, int64_t stride)
      : pass_bytes_(static_cast<int>(stride) * kSize * kPassLines) {
    const int line = thread / kLineChunks;
    const int along = thread % kLineChunks * kChunkSize;
    const int x = kAlongK ? line : along;
    k_ = kAlongK ? along : line;
    JG_UNROLL
    for (int i = 0; i < kHalves; ++i) {
      const Half& half = i == 1 || x >= kHalf ? upper : lower;
      const int64_t offset = kAlongK ? x % kHalf * stride + k_ : k_ * stride + x % kHalf;
      halves_[i] = {half.data + offset * kSize, half.inside - x % kHalf};
    }
  }

  // Starts to copy the next stage, with zeros from step `depth` on. Zeros in both operands, and not
  // a mask on one, are what keep a neighbouring group's NaN out.
  JG_DEVICE void CopyNext(int thread, std::byte* stage, int depth) {
    if (thread >= kLines * kLineChunks) return;
    std::byte* to = stage + Place(thread / kLineChunks, thread % kLineChunks);
    JG_UNROLL
    for (Half& half : halves_) {
      const std::byte* from = half.data;
      JG_UNROLL
      for (int line = 0; line < kLines / kHalves; line += kPassLines) {
        CopyAsync(to, from,
                  (kAlongK ? line : 0) < half.inside && (kAlongK ? 0 : line) < depth - k_);
        to += ptrdiff_t{kBlockThreads} * kChunkBytes;
        from += pass_bytes_;
      }
      half.data = kAlongK ? half.data + kStageDepthBytes : from;
    }
  }

  // Loads 16 values of x from `x` on, for one mma's depth. For a, register i covers half i % 2 of
  // those, and half i / 2 of that depth. For b it is the other way round: an mma needs its two
  // words of b in adjacent registers, and would otherwise cost two moves.
  template <Slot kSlot>
  static JG_DEVICE void Load(int thread, uint32_t (&to)[4], const std::byte* stage, int x,
                             int mma) {
    const int lane = thread % kWarpThreads;
    const auto x_half = [](int i) { return kSlot == kA ? i % 2 : i / 2; };
    const auto k_half = [](int i) { return kSlot == kA ? i / 2 : i % 2; };
    const int matrix = lane / 8;
    if constexpr (kAlongK) {
      LoadMatrices<false>(
          to, stage + Place(x + 8 * x_half(matrix) + lane % 8, 2 * mma + k_half(matrix)));
    } else if constexpr (kType != DType::kF32) {
      LoadMatrices<true>(
          to, stage + Place(16 * mma + 8 * k_half(matrix) + lane % 8, x / 8 + x_half(matrix)));
    } else {
      // ldmatrix transposes only 16-bit words.
      JG_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int own = x + 8 * x_half(i) + lane / 4;
        const int place = Place(8 * mma + 4 * k_half(i) + lane % 4, own / 4) + own % 4 * kSize;
        to[i] = InShared(*reinterpret_cast<const uint32_t*>(stage + place));
      }
    }
    if constexpr (kType == DType::kF32) {
      JG_UNROLL
      for (uint32_t& bits : to) bits = RoundToTf32(bits);
    }
  }

 private:
  template <typename Staged>
  friend class IndexedOperand;

  static constexpr int kChunkSize = kChunkBytes / kSize;
  static constexpr int kLineChunks = (kAlongK ? kDepth : kExtent) / kChunkSize;
  static constexpr int kLines = kAlongK ? kExtent : kDepth;
  static constexpr int kPassLines = kBlockThreads / kLineChunks;
  static constexpr int kHalves = kAlongK && kLines > kPassLines ? 2 : 1;
  // A thread's chunks then all have the same place in their lines.
  static_assert(kLineChunks % 8 == 0 && kPassLines % 8 == 0);

  static JG_DEVICE int Place(int line, int chunk) {
    // ldmatrix reads one chunk of each of 8 lines; the plain loads read two chunks of each of 4.
    const int swizzle = kAlongK || kType != DType::kF32 ? line & 7 : (line & 3) * 2;
    return (line * kLineChunks + (chunk ^ swizzle)) * kChunkBytes;
  }

  Half halves_[kHalves];
  int pass_bytes_;
  int k_;
};

}  // namespace jax_gemm::cuda
