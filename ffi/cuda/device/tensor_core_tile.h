// A block's tile of the product on the tensor cores of sm_80 and later.
//
// It has the interface of FmaTile, and serves the problems that SuitsTensorCores accepts. One that
// is indexed serves those with a LineIndex, and only in 16 bits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/epilogue.h"
#include "cuda/device/element.h"
#include "cuda/device/indexed_operand.h"
#include "cuda/device/staged_operand.h"

namespace jax_gemm::cuda {

template <int kTileRows, bool kIsIndexed = false>
class TensorCoreTile {
 public:
  using Position = FourElements;
  static constexpr int kRows = kTileRows;
  // Where two blocks fit, one's epilogue overlaps with the other's main loop.
  static constexpr int kBlocksPerSm = kGroupedBlocksPerSm;
  // Two blocks of 72 KiB fit an A100. The tallest tile needs 96 for three stages: an H100 holds
  // two, and with the kernel's static arrays, one is just under the 99 KiB of sm_86 and sm_89.
  static constexpr int kSharedBytes = (kRows == 128 ? 96 : 72) << 10;

  static JG_INLINE int Cols(const Problem& problem) { return kTensorCoreCols / problem.products(); }

  // Only the main loop depends on the dtype and the layout, so one kernel holds all of them.
  JG_DEVICE void Accumulate(const Problem& problem, const Patch& patch, int64_t a_at, int64_t b_at,
                            int64_t depth, int64_t entry = 0) {
    const Steps run{a_at, b_at, entry, static_cast<int>(depth)};
    if (problem.tensors.a.dtype == DType::kBF16) {
      AccumulateAs<DType::kBF16>(problem, patch, run);
    } else if (problem.tensors.a.dtype == DType::kF16) {
      AccumulateAs<DType::kF16>(problem, patch, run);
    } else if constexpr (!kIsIndexed) {
      AccumulateAs<DType::kF32>(problem, patch, run);
    }
  }

  // The sums pass through shared memory. That brings gate and up to one thread, and whole rows to
  // one warp.
  JG_DEVICE void Finish(const Problem& problem, const Patch& patch) {
    constexpr int kStride =
        kTensorCoreCols + 8;  // The pairs that half a warp writes fill the banks.
    static_assert(sizeof(float) * kRows * kStride <= kSharedBytes);
    using Pair = Run<float, 2>;
    auto* staged = reinterpret_cast<float*>(DynamicShared());
    const int thread = FreshThread();
    const int lane = thread % kWarpThreads;
    JG_UNROLL
    for (int i = 0; i < 2 * kWarpRows; ++i) {
      JG_UNROLL
      for (int j = 0; j < 2 * kWarpCols; ++j) {
        const int place = (FirstRow(thread) + 8 * i + lane / 4) * kStride + FirstCol(thread) +
                          8 * j + lane % 4 * 2;
        const int first = i % 2 * 2;
        const Pair pair{{sum_[i / 2][j][first], sum_[i / 2][j][first + 1]}};
        InShared(*reinterpret_cast<Pair*>(staged + place)) = pair;
      }
    }
    __syncthreads();
    const int row_threads = Cols(problem) / 4;
    const int col = thread % row_threads * 4;
    const int up = kTensorCoreCols - Cols(problem);
    for (int row = thread / row_threads; row < patch.rows && col < patch.cols;
         row += kBlockThreads / row_threads) {
      const int place = row * kStride + col;
      const FourElements at{problem.n.Advance(problem.m.Advance(patch.at, row), col)};
      ApplyEpilogue<RunMath<4>>(problem.epilogue, problem.tensors, at,
                                {InShared(*reinterpret_cast<const Quad*>(staged + place)),
                                 InShared(*reinterpret_cast<const Quad*>(staged + place + up))});
    }
  }

 private:
  struct Steps {
    int64_t a;
    int64_t b;
    int64_t entry;
    int depth;
  };

  // The 8 warps form a grid, and each has kWarpRows x kWarpCols squares of 16 x 16.
  static constexpr int kGridRows = kRows == kFewRows ? 1 : 2;
  static constexpr int kGridCols = kBlockThreads / kWarpThreads / kGridRows;
  static constexpr int kWarpRows = kRows / kGridRows / 16;
  static constexpr int kWarpCols = kTensorCoreCols / kGridCols / 16;

  static constexpr int kABytes = kRows * kStageDepthBytes;
  static constexpr int kStageBytes = kABytes + kTensorCoreCols * kStageDepthBytes;
  static constexpr int kStages = kSharedBytes / kStageBytes;

  static JG_DEVICE int FirstRow(int thread) {
    return thread / kWarpThreads / kGridCols * kWarpRows * 16;
  }
  static JG_DEVICE int FirstCol(int thread) {
    return thread / kWarpThreads % kGridCols * kWarpCols * 16;
  }

  template <DType kType>
  JG_DEVICE void AccumulateAs(const Problem& problem, const Patch& patch, const Steps& run) {
    if (problem.ragged == Ragged::kK) {
      if constexpr (kIsIndexed) {
        if (problem.index.Serves(kB))
          return MainLoop<kType, false, false, Indexed::kB>(problem, patch, run);
      }
      if constexpr (kRows != kFewRows) MainLoop<kType, false, false>(problem, patch, run);
    } else if (problem.k.stride[kB] == 1) {
      MainLoop<kType, true, true>(problem, patch, run);
    } else {
      MainLoop<kType, true, false>(problem, patch, run);
    }
  }

  template <DType kType, bool kAAlongK, bool kBAlongK,
            Indexed kIndexed = kIsIndexed ? Indexed::kA : Indexed::kNeither>
  JG_DEVICE void MainLoop(const Problem& problem, const Patch& patch, const Steps& run) {
    using A = StagedOperand<kType, kRows, kAAlongK>;
    using B = StagedOperand<kType, kTensorCoreCols, kBAlongK>;
    const Tensors& t = problem.tensors;
    const int64_t m_stride = problem.m.stride[kA];
    const int64_t n_stride = problem.n.stride[kB];
    const bool gated = problem.products() == 2;
    const int thread = FreshThread();
    // NOLINTBEGIN(misc-const-correctness): only one that an index replaces stays unchanged.
    A a(thread, {t.a.At(run.a), patch.rows},
        {t.a.At(run.a + A::kHalf * m_stride), patch.rows - A::kHalf},
        kAAlongK ? m_stride : problem.k.stride[kA]);
    const int upper = gated ? 0 : B::kHalf;
    B b(thread, {t.b[0].At(run.b), patch.cols},
        {t.b[gated ? 1 : 0].At(run.b + upper * n_stride), patch.cols - upper},
        kBAlongK ? n_stride : problem.k.stride[kB]);
    // NOLINTEND(misc-const-correctness)
    if constexpr (kIndexed == Indexed::kA) {
      IndexedOperand<A> lines(thread, problem.index, run.entry, t.a.At(run.a), patch.rows);
      RunStages<kType, A, B>(thread, lines, b, run.depth);
    } else if constexpr (kIndexed == Indexed::kB) {
      IndexedOperand<B> lines(thread, problem.index, run.entry, t.b[0].At(run.b), patch.cols);
      RunStages<kType, A, B>(thread, a, lines, run.depth);
    } else {
      RunStages<kType, A, B>(thread, a, b, run.depth);
    }
  }

  // While one stage is multiplied, the copies into all the others are under way.
  template <DType kType, typename A, typename B, typename CopierOfA, typename CopierOfB>
  JG_DEVICE void RunStages(int thread, CopierOfA& a, CopierOfB& b, int depth) {
    // The copies run this many steps of K ahead. The stage after the newest is thus the oldest.
    constexpr int kAhead = (kStages - 1) * A::kDepth;
    int to_copy = depth;
    int stage = 0;
    const auto copy_next = [&] {
      std::byte* to = DynamicShared() + stage;
      if (to_copy > 0) {
        a.CopyNext(thread, to, to_copy);
        b.CopyNext(thread, to + kABytes, to_copy);
      }
      CommitCopies();
      to_copy -= A::kDepth;
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    };
    JG_NO_UNROLL
    for (int i = 0; i < kStages - 1; ++i) copy_next();
    while (to_copy > -kAhead) {  // NOLINT(bugprone-infinite-loop): copy_next counts it down.
      WaitForCopies<kStages - 2>();
      __syncthreads();  // Everyone's copies have landed, and the stage before is free again.
      copy_next();
      Multiply<kType, A, B>(thread, DynamicShared() + stage);
    }
    __syncthreads();
  }

  template <DType kType, typename A, typename B>
  JG_DEVICE void Multiply(int thread, const std::byte* stage) {
    JG_UNROLL
    for (int mma = 0; mma < kStageDepthBytes / kMmaDepthBytes; ++mma) {
      uint32_t b[kWarpCols][4] = {};
      JG_UNROLL
      for (int j = 0; j < kWarpCols; ++j)
        B::template Load<kB>(thread, b[j], stage + kABytes, FirstCol(thread) + 16 * j, mma);
      JG_UNROLL
      for (int i = 0; i < kWarpRows; ++i) {
        uint32_t a[4] = {};
        A::template Load<kA>(thread, a, stage, FirstRow(thread) + 16 * i, mma);
        JG_UNROLL
        for (int j = 0; j < 2 * kWarpCols; ++j) {
          const int first = j % 2 * 2;
          Mma<kType>(sum_[i][j], a, b[j / 2][first], b[j / 2][first + 1]);
        }
      }
    }
  }

  float sum_[kWarpRows][2 * kWarpCols][4] = {};
};

}  // namespace jax_gemm::cuda
