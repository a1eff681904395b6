// A block's tile of an encoded product. The words of b go straight to the registers of the thread
// that multiplies them, and are decoded there. The rows of a pass through shared memory as floats.
#pragma once

#include <cstdint>

#include "cuda/device/encoded_rows.h"
#include "cuda/device/line.h"
#include "cuda/device/slices.h"
#include "cuda/intrinsics/sm80.h"
#include "cuda/kernels/encoded.h"

namespace jax_gemm::cuda {

// kWidth counts the columns of both parts of a gated b.
template <int kTileRows, int kWidth, int kStageDepth>
class EncodedTile {
 public:
  using Params = SlicedProblem;
  static constexpr int kRows = kTileRows;
  static constexpr int kBlocksPerSm = 2;

  static JG_INLINE int Cols(const Problem& problem) { return kWidth / problem.products(); }

 protected:
  static constexpr int kDepth = kStageDepth;
  // The four extra words spread the rows over the banks.
  static constexpr int kStride = kDepth + 4;

  struct Shared {
    // A stage of a, and in the end the sums.
    alignas(16) uint32_t words[kRows * kStride];
    EncodedRows<kRows> rows;
  };

  // Columns past the patch repeat its last one.
  static JG_DEVICE Column ColumnAt(const Problem& problem, const Patch& patch, int place) {
    return {problem, patch, place / Cols(problem), Min(place % Cols(problem), patch.cols - 1)};
  }

  // Replaces the stage by the steps from k on. Rows from the patch's last to `rows` are 0. An a
  // that is quantised in blocks is staged with its scales, which TF32 could not hold.
  template <bool kAsTf32>
  static JG_DEVICE void Stage(const Problem& problem, const Patch& patch, Shared& shared, int64_t k,
                              int rows) {
    constexpr int kRuns = kDepth / kRunSteps;
    __syncthreads();
    JG_NO_UNROLL
    for (int i = Thread(); i < rows * kRuns; i += kBlockThreads) {
      const int row = i / kRuns;
      const int step = i % kRuns * kRunSteps;
      Eight x{};
      if (!kAsTf32 && problem.has_integer_blocks()) {
        const QuantizedRun run = QuantizeInBlocks(problem, RowOfA(problem, patch, row), k + step);
        JG_UNROLL
        for (int j = 0; j < kRunSteps; ++j) x.at[j] = run.values.at[j] * run.scales[j / 4];
      } else if (row < patch.rows) {
        x = shared.rows.Read(problem, patch, row, k + step);
      }
      JG_UNROLL
      for (int half = 0; half < 2; ++half) {
        Quad quad;
        JG_UNROLL
        for (int j = 0; j < 4; ++j) {
          const float value = x.at[4 * half + j];
          quad.at[j] = kAsTf32 ? AsFloat(RoundToTf32(AsBits(value))) : value;
        }
        InShared(*reinterpret_cast<Quad*>(&shared.words[PlaceOfHalf(row, step, half)])) = quad;
      }
    }
    __syncthreads();
  }

  static JG_DEVICE Eight Staged(const Shared& shared, int row, int step) {
    Eight x;
    JG_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Quad quad =
          InShared(*reinterpret_cast<const Quad*>(&shared.words[PlaceOfHalf(row, step, half)]));
      JG_UNROLL
      for (int j = 0; j < 4; ++j) x.at[4 * half + j] = quad.at[j];
    }
    return x;
  }

  // In every other 32 steps, the halves of a run change places. Eight threads that each store one
  // half then fill the banks.
  static JG_DEVICE int PlaceOfHalf(int row, int step, int half) {
    return row * kStride + step + 4 * (half ^ (step >> 5 & 1));
  }

  // Each row holds kShares times kWidth shares of its sums, which are added in order.
  template <int kShares>
  static JG_DEVICE void Finish(const Params& problem, const Patch& patch, const Slice& slice,
                               const Shared& shared) {
    static_assert(kShares * kWidth <= kStride);
    if (Thread() < patch.rows && WritesNotes(problem, patch, slice)) {
      NoteOf(problem, patch.at, Thread()).scale = shared.rows[Thread()].scale;
    }
    __syncthreads();
    JG_NO_UNROLL
    for (int i = Thread(); i < patch.rows * patch.cols; i += kBlockThreads) {
      const int row = i / patch.cols;
      const int col = i % patch.cols;
      uint32_t sums[2] = {};
      for (int share = 0; share < kShares; ++share) {
        const int first = row * kStride + share * kWidth + col;
        sums[0] = AddSums(SumsIntegers(problem), sums[0], InShared(shared.words[first]));
        sums[1] = AddSums(SumsIntegers(problem), sums[1],
                          InShared(shared.words[first + kWidth - Cols(problem)]));
      }
      if (problem.slices == 1) {
        FinishEncoded(problem, problem.n.Advance(problem.m.Advance(patch.at, row), col), sums,
                      shared.rows[row].scale);
        continue;
      }
      const int64_t at = patch.at[kSum] + row * problem.m.stride[kSum] + col;
      problem.Partials(slice.index, 0)[at] = sums[0];
      if (problem.products() == 2) problem.Partials(slice.index, 1)[at] = sums[1];
    }
  }
};

// Plain multiply-adds in full float32, for any GPU and any blocks. With few rows it is bound by
// memory, so the tile is one panel wide, and its threads share out K.
class FewRowsTile : public EncodedTile<kEncodedFewRows, kPanel, kEncodedFewRowsDepth> {
 public:
  static JG_DEVICE void Run(const Params& problem, const Patch& patch, const Slice& slice) {
    __shared__ Shared shared;
    shared.rows.Build(problem, patch);
    uint32_t sums[kRows] = {};
    WithBits(problem.formats.b.element,
             [&]<int kBits>() { Multiply<kBits>(problem, patch, slice, shared, sums); });
    __syncthreads();
    JG_UNROLL
    for (int row = 0; row < kRows; ++row) {
      InShared(shared.words[row * kStride + Thread()]) = sums[row];
    }
    Finish<kShares>(problem, patch, slice, shared);
  }

 private:
  static constexpr int kShares = kBlockThreads / kPanel;
  static constexpr int kRoundSteps = kShares * kRunSteps;

  template <int kBits>
  static JG_DEVICE void Multiply(const Problem& problem, const Patch& patch, const Slice& slice,
                                 Shared& shared, uint32_t (&sums)[kRows]) {
    // So many runs of b are under way at once.
    constexpr int kRounds = Min(64 / kBits, kDepth / kRoundSteps);
    const Column column = ColumnAt(problem, patch, static_cast<int>(Thread() % kPanel));
    const int own = static_cast<int>(Thread() / kPanel) * kRunSteps;
    const int64_t depth = slice.end;
    for (int64_t k = slice.begin; k < depth; k += int64_t{kRounds} * kRoundSteps) {
      Words<kBits> words[kRounds];
      JG_UNROLL
      for (int64_t i = 0; i < kRounds; ++i) {
        words[i] = column.Load<kBits>(k + i * kRoundSteps + own, depth);
      }
      if (k % kDepth == 0) Stage<false>(problem, patch, shared, k, patch.rows);
      // The words move up a place in each turn, so that the code that follows exists only once.
      const int64_t end = Min(k + int64_t{kRounds} * kRoundSteps, depth);
      JG_NO_UNROLL
      for (int64_t step = k + own; step < end; step += kRoundSteps) {
        const Eight w =
            column.Adjust(problem, step, Decode<kBits>(problem.formats.b.element, words[0]));
        JG_UNROLL
        for (int i = 1; i < kRounds; ++i) words[i - 1] = words[i];
        JG_UNROLL
        for (int row = 0; row < kRows; ++row) {
          if (row >= patch.rows) break;
          const Eight x = Staged(shared, row, static_cast<int>(step % kDepth));
          float steps = 0;
          JG_UNROLL
          for (int j = 0; j < kRunSteps; ++j) steps = fmaf(x.at[j], w.at[j], steps);
          sums[row] = AddSteps(SumsIntegers(problem), sums[row], steps);
        }
      }
    }
  }
};

// On the tensor cores of sm_80 and later, in TF32. That holds every 16-bit float, every fp8 value
// and every byte less its zero point exactly, so one main loop serves them all. A block's scale
// applies to the sum of each kEncodedRoundSteps steps.
//
// Each warp has 16 columns, as the first factor of its mma. Any order of K will do if both factors
// keep it, so a lane takes eight consecutive steps.
class ManyRowsTile : public EncodedTile<kEncodedManyRows, kEncodedCols, kEncodedManyRowsDepth> {
 public:
  static JG_DEVICE void Run(const Params& problem, const Patch& patch, const Slice& slice) {
    __shared__ Shared shared;
    shared.rows.Build(problem, patch);
    Sums sums = {};
    WithBits(problem.formats.b.element,
             [&]<int kBits>() { Multiply<kBits>(problem, patch, slice, shared, sums); });
    __syncthreads();
    JG_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      JG_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = 8 * group + Thread() % 4 * 2 + i % 2;
        InShared(shared.words[row * kStride + Place(i / 2)]) = sums[group][i];
      }
    }
    Finish<1>(problem, patch, slice, shared);
  }

 private:
  static constexpr int kGroups = kRows / 8;
  using Sums = uint32_t[kGroups][4];

  // Of this thread's two columns.
  static JG_DEVICE int Place(int i) {
    return Thread() / kWarpThreads * 16 + 8 * i + Thread() % kWarpThreads / 4;
  }

  template <int kBits>
  static JG_DEVICE void Multiply(const Problem& problem, const Patch& patch, const Slice& slice,
                                 Shared& shared, Sums& sums) {
    const Column columns[] = {ColumnAt(problem, patch, Place(0)),
                              ColumnAt(problem, patch, Place(1))};
    const int own = Thread() % 4 * kRunSteps;
    const int64_t depth = slice.end;
    const auto load = [&](int i, int64_t k) { return columns[i].Load<kBits>(k + own, depth); };
    Words<kBits> words[] = {load(0, slice.begin), load(1, slice.begin)};
    JG_NO_UNROLL
    for (int64_t k = slice.begin; k < depth; k += kEncodedRoundSteps) {
      if (k % kDepth == 0) Stage<true>(problem, patch, shared, k, RoundUp(patch.rows, 8));
      uint32_t w[kRunSteps / 2][4];
      float scales[2];
      JG_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Eight values = Decode<kBits>(problem.formats.b.element, words[i]);
        words[i] = load(i, k + kEncodedRoundSteps);
        const Column::Params params = columns[i].ParamsAt(problem, k);
        scales[i] = params.scale;
        JG_UNROLL
        for (int j = 0; j < kRunSteps; ++j) {
          w[j / 2][j % 2 * 2 + i] = RoundToTf32(AsBits(values.at[j] - params.zero_point));
        }
      }
      JG_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        if (8 * group >= patch.rows) break;
        const Eight x = Staged(shared, 8 * group + Thread() % kWarpThreads / 4,
                               static_cast<int>(k % kDepth) + own);
        float steps[4] = {};
        JG_UNROLL
        for (int j = 0; j < kRunSteps; j += 2) {
          Mma<DType::kF32>(steps, w[j / 2], AsBits(x.at[j]), AsBits(x.at[j + 1]));
        }
        JG_UNROLL
        for (int i = 0; i < 4; ++i) {
          sums[group][i] =
              AddSteps(SumsIntegers(problem), sums[group][i], steps[i] * scales[i / 2]);
        }
      }
    }
  }
};

}  // namespace jax_gemm::cuda
