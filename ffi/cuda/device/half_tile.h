// A block's tile of the product of a 16-bit a and an encoded b, on the tensor cores of sm_80 and
// later.
//
// b passes through shared memory as it is stored, and is decoded in registers. An element less its
// zero point is exact in a's type, but its product with a scale would not be. So the scale of a
// block applies to the float32 sum of each 16 or 32 steps, and nothing is rounded to 16 bits.
//
// The warps form two teams of four, each of which spans the columns. The second team takes the
// lower rows of the tile. If there are none, it takes the second round of each stage.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/device/half_stage.h"

namespace jax_gemm::cuda {

template <int kTileRows>
class HalfTile {
 public:
  using Params = HalfProblem;
  static constexpr int kRows = kTileRows;
  static constexpr int kBlocksPerSm = kGroupedBlocksPerSm;

  static JG_INLINE int Cols(const Problem& problem) { return kEncodedCols / problem.products(); }

  static JG_DEVICE void Run(const Params& problem, const Patch& patch, const Slice& slice) {
    Sums sums = {};
    if (problem.tensors.a.dtype == DType::kBF16) {
      MainLoop<DType::kBF16>(problem, patch, slice, sums);
    } else {
      MainLoop<DType::kF16>(problem, patch, slice, sums);
    }
    Spread(sums, ColumnScales(problem, patch));
    FinishFloatSums(problem, patch, slice,
                    [&]<typename T>(const auto& visit) { ForEachSum<T>(problem, patch, visit); });
  }

 private:
  static constexpr bool kIsShort = kRows == kHalfFewRows;
  static constexpr int kTeamThreads = kBlockThreads / 2;
  static constexpr int kTeamRows = kIsShort ? kRows : kRows / 2;
  static constexpr int kGroups = kTeamRows / 8;
  static constexpr int kGroupsAtOnce = kIsShort ? 1 : 2;
  static constexpr int kStages = HalfLeastStages(kRows);
  // Of the sums in shared memory. The four extra words spread the rows over the banks.
  static constexpr int kStride = kEncodedCols + 4;
  static_assert(2 * kTeamRows * kStride * 4 <= HalfSharedBytes(kRows));

  // [group of eight rows][pair of a lane's columns][2 * column of the pair + row of the lane].
  using Sums = float[kGroups][2][4];

  // The short tile has registers to spare, and few instructions for each byte of b. The tall one
  // has it the other way round, so it reads its place from shared memory, and its thread, at each
  // use.
  template <typename T>
  using Held = std::conditional_t<kIsShort, const T, const T&>;

  static JG_DEVICE bool TeamsShareRows(const Patch& patch) {
    return kIsShort || patch.rows <= kTeamRows;
  }

  // While one stage is multiplied, the copies into all the others are under way.
  template <DType kType>
  static JG_DEVICE void MainLoop(const Params& problem, Held<Patch> patch, Held<Slice> slice,
                                 Sums& sums) {
    const HalfStages& stages = problem.stages;
    const auto thread = [first = FreshThread()] { return kIsShort ? first : FreshThread(); };
    const auto team = [&] { return thread() / kTeamThreads; };
    const auto first_row = [&] { return TeamsShareRows(patch) ? 0 : team() * kTeamRows; };
    const HalfCopier<kRows> copier(problem, patch, thread());
    const HalfReader reader(stages, thread(), first_row());
    int stage = 0;
    JG_NO_UNROLL
    for (int k = static_cast<int>(slice.begin);
         k < static_cast<int>(slice.end) + stages.steps_ahead; k += kHalfStageSteps) {
      if (stages.steps_ahead == (kStages - 1) * kHalfStageSteps) {
        WaitForCopies<kStages - 2>();
      } else {
        WaitForCopies<2 * kStages - 2>();
      }
      __syncthreads();  // Everyone's copies have landed, and the stage before is free again.
      const int end = static_cast<int>(slice.end);
      if (k < end) copier.Copy(problem, patch, thread(), DynamicShared() + stage, k, end);
      CommitCopies();
      // The stage after the newest is the oldest.
      stage += stages.stage_bytes;
      if (stage == stages.ring_bytes) stage = 0;
      if (k < static_cast<int>(slice.begin) + stages.steps_ahead) continue;
      const bool share_rows = TeamsShareRows(patch);
      const int team_rows = patch.rows - first_row();
      int round = share_rows ? team() : 0;
      JG_NO_UNROLL
      do {
        Round<kType>(problem, reader, DynamicShared() + stage, round, team_rows, sums);
      } while (!share_rows && ++round < 2);
    }
    __syncthreads();
  }

  template <DType kType>
  static JG_DEVICE void Round(const Params& problem, const HalfReader& reader,
                              const std::byte* stage, int round, int team_rows, Sums& sums) {
    const HalfStages& stages = problem.stages;
    HalfWeights weights;
    reader.Weights<kType>(problem, stage, round, weights);

    const auto for_each_group = [&](const auto& visit) {
      JG_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        // Besides saving work, these branches keep the compiler from overlapping more groups than
        // it has registers for.
        if (group > 0 && group % kGroupsAtOnce == 0 && 8 * group >= team_rows) break;
        visit(group);
      }
    };
    const auto multiply = [&](float (&to)[2][4], int group, int mma) {
      const auto rows = reader.Rows(stages, stage, group, 2 * round + mma);
      Mma<kType>(to[0], weights[mma][0], rows.at[0], rows.at[1]);
      Mma<kType>(to[1], weights[mma][1], rows.at[0], rows.at[1]);
    };
    const auto add_unit = [&](int first_mma, int last_mma) {
      const Quad scales = reader.Scales(stages, stage, 2 * round + first_mma);
      for_each_group([&](int group) {
        float unit[2][4] = {};
        multiply(unit, group, first_mma);
        if (last_mma != first_mma) multiply(unit, group, last_mma);
        JG_UNROLL
        for (int i = 0; i < 8; ++i) {
          float& sum = sums[group][i / 4][i % 4];
          sum = fmaf(unit[i / 4][i % 4], scales.at[i / 2], sum);
        }
      });
    };
    if (!stages.scales_units) {
      for_each_group([&](int group) {
        multiply(sums[group], group, 0);
        multiply(sums[group], group, 1);
      });
    } else if (stages.unit_steps == kHalfMmaSteps) {
      add_unit(0, 0);
      add_unit(1, 1);
    } else {
      add_unit(0, 1);
    }
  }

  // Of a thread's four columns, among those of the tile.
  static JG_DEVICE int FirstPlace(int thread) { return thread % kTeamThreads / 4 * 4; }

  // The scales that do not change along K. With slices, they are left to the slice sum kernel.
  static JG_DEVICE Quad ColumnScales(const Params& problem, const Patch& patch) {
    Quad scales = RunMath<4>::Splat(1);
    const OperandFormat& format = problem.formats.b;
    if (problem.slices > 1 || !format.has_scale() || format.has_blocks()) return scales;
    const int place = FirstPlace(FreshThread());
    const Tensor& scale = problem.tensors.b_scale[place / Cols(problem)];
    JG_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int col = Min(place % Cols(problem) + i, patch.cols - 1);
      scales.at[i] = scale.Get<float>(patch.at[kBParams] + col * problem.n.stride[kBParams]);
    }
    return scales;
  }

  // The sums pass through shared memory, the second team's below the first's. That brings gate and
  // up to one thread, and whole rows to one warp.
  static JG_DEVICE void Spread(const Sums& sums, const Quad& scales) {
    const int thread = FreshThread();
    const int lane = thread % kWarpThreads;
    const int row = thread / kTeamThreads * kTeamRows + lane % 4 * 2;
    const int col = FirstPlace(thread);
    JG_UNROLL
    for (int i = 0; i < 2 * kGroups; ++i) {
      const float (&pairs)[2][4] = sums[i / 2];
      const int own = i % 2;
      const Quad quad{{pairs[0][own], pairs[0][2 + own], pairs[1][own], pairs[1][2 + own]}};
      InShared(SpreadAt<Quad>(row + i / 2 * 8 + own, col)) = quad * scales;
    }
    __syncthreads();
  }

  template <typename T>
  static JG_DEVICE T& SpreadAt(int row, int place) {
    const int word = row * kStride + place;
    return *reinterpret_cast<T*>(reinterpret_cast<float*>(DynamicShared()) + word);
  }

  template <typename T>
  static JG_DEVICE T SumAt(const Problem& problem, const Patch& patch, int row, int col, int part) {
    const int place = col + part * (kEncodedCols - Cols(problem));
    const T sum = InShared(SpreadAt<T>(row, place));
    return TeamsShareRows(patch) ? sum + InShared(SpreadAt<T>(row + kTeamRows, place)) : sum;
  }

  // Calls visit(row, col, gate or only part, up) for this thread's share of the sums, which it
  // takes as floats or as quads.
  template <typename T, typename Visit>
  static JG_DEVICE void ForEachSum(const Problem& problem, const Patch& patch, const Visit& visit) {
    constexpr int kWidth = std::is_same_v<T, Quad> ? 4 : 1;
    const int thread = FreshThread();
    const int row_threads = Cols(problem) / kWidth;
    const int col = thread % row_threads * kWidth;
    JG_NO_UNROLL
    for (int row = thread / row_threads; row < patch.rows && col < patch.cols;
         row += kBlockThreads / row_threads) {
      visit(row, col, SumAt<T>(problem, patch, row, col, 0), SumAt<T>(problem, patch, row, col, 1));
    }
  }
};

}  // namespace jax_gemm::cuda
