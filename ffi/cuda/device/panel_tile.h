// A block's tile of the product of a and packed, quantised weights, on the tensor cores of sm_80
// and later.
//
// An element of b less its zero point is exact in 16 bits, and so is each RowForm of a. The
// parameters apply to the float32 sum of each unit: its scale to the sum of the products, and its
// offset to the sum of a, which an mma with ones finds. So nothing is rounded to 16 bits, and a
// unit's sum of integers is exact.
//
// A product of few rows is bound by reading b, so every SM needs a tile. The host therefore makes
// the tile as narrow as that takes, and the teams of warps share out K.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/device/encoded_rows.h"
#include "cuda/device/panel_stage.h"
#include "cuda/device/slices.h"

namespace jax_gemm::cuda {

// Offsets in shared memory and along K are worked out in 32 bits, which are faster and enough.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)

template <int kTileRows>
class PanelTile {
 public:
  using Params = PanelProblem;
  static constexpr int kRows = kTileRows;
  static constexpr int kBlocksPerSm = kGroupedBlocksPerSm;

  // The problem must be a Params.
  static JG_INLINE int Cols(const Problem& problem) {
    return static_cast<const Params&>(problem).stages.cols >> (problem.products() - 1);
  }

  static JG_DEVICE void Run(const Params& problem, const Patch& patch, const Slice& slice) {
    if (patch.at[kA] < problem.window_begin || patch.at[kA] >= problem.window_end) return;
    Sums sums = {};
    if (problem.tensors.a.dtype == DType::kBF16) {
      MainLoop<DType::kBF16>(problem, patch, slice, sums);
    } else {
      MainLoop<DType::kF16>(problem, patch, slice, sums);
    }
    Spread(problem, sums);
    if (kIsShort && problem.is_integer()) return FinishIntegers(problem, patch, slice);
    FinishFloatSums(problem, patch, slice,
                    [&]<typename T>(const auto& visit) { ForEachSum<T>(problem, patch, visit); });
  }

 private:
  static constexpr bool kIsShort = kRows == kPanelFewRows;
  static constexpr int kGroups = kRows / 8;
  static constexpr int kGroupsAtOnce = kIsShort ? 1 : 2;
  static constexpr int kLongestSegment = kPanelSegmentUnits * kPanelRoundSteps;
  // In shared memory, so many extra words spread the rows of sums over the banks.
  static constexpr int kSumPadding = 8;
  static_assert(kPanelWarps * kRows * (kPanelWarpCols + kSumPadding) * 4 <= kPanelSharedBytes);

  // [group of eight rows][pair of a lane's columns][2 * column of the pair + row of the lane]. In
  // a product of integers these are the bits of int32 sums.
  using Sums = float[kGroups][2][4];

  // What becomes of a unit's sums.
  struct Terms {
    bool offsets = false;
    bool row_scales = false;
    bool integers = false;
  };

  // While one stage is multiplied, the copies into all the others are under way. The tall tile has
  // no registers to spare, so it works out its addresses anew for each stage.
  template <DType kType>
  static JG_DEVICE void MainLoop(const Params& problem, const Patch& patch, const Slice& slice,
                                 Sums& sums) {
    const PanelStages& stages = problem.stages;
    const PanelSeat first_seat(problem, FreshThread());
    const auto seat = [&] { return kIsShort ? first_seat : PanelSeat(problem, FreshThread()); };
    const int first_segment = static_cast<int>(slice.begin) >> (stages.chunk_shift + 3);
    PanelCopier copier(problem, patch, first_seat, first_segment + first_seat.team());
    const PanelCursor cursor(stages, patch, first_seat);
    const int steps_ahead = (stages.count - 1) * stages.stage_steps;
    const auto begin = [&] { return static_cast<int>(slice.begin); };
    const auto end = [&] { return static_cast<int>(slice.end); };
    int stage = 0;
    JG_NO_UNROLL
    for (int k = begin() - steps_ahead; k < end(); k += stages.stage_steps) {
      const bool is_filled = k >= begin();
      if (is_filled) AwaitOldest(stages.count);
      if (kIsShort && k + steps_ahead < end()) {
        copier.CopyNext(DynamicShared() + stage);
      } else if (k + steps_ahead < end()) {
        const int segment = ((k + steps_ahead) >> (stages.chunk_shift + 3)) + seat().team();
        PanelCopier(problem, patch, seat(), segment).CopyNext(DynamicShared() + stage);
      }
      CommitCopies();
      // The stage after the newest is the oldest.
      stage += stages.stage_bytes;
      if (stage == stages.ring_bytes) stage = 0;
      if (!is_filled) {
        if (k + stages.stage_steps == begin()) PanelParameters<kType>(problem, seat()).Start(patch);
        continue;
      }
      const int steps = Min(end() - k - seat().team() * stages.segment_steps, stages.segment_steps);
      if (steps <= 0) continue;
      PanelParameters<kType>(problem, seat()).Decode(DynamicShared() + stage);
      PanelCursor at = (kIsShort ? cursor : PanelCursor(stages, patch, seat())).InStage(stage);
      const int rows = patch.rows;
      if constexpr (kIsShort) {
        if (rows <= 8 && steps == kLongestSegment && AddLongSegment<kType>(problem, at, sums))
          continue;
      }
      JG_NO_UNROLL
      do {
        PanelWeights weights;
        ReadWeights<kType, KnownElements::kNone>(problem, at, weights);
        WithTerms<kType>(stages, [&]<Terms kTerms>() {
          AddRound<kType, kTerms>(stages, at, rows, weights, sums);
        });
        at.NextRound(stages.round_units);
      } while (at.round * kPanelRoundSteps < steps);
    }
    __syncthreads();
  }

  // Afterwards everyone's copies into it have landed, and the stage before it is free again.
  static JG_DEVICE void AwaitOldest(int stages) {
    static_assert(kPanelMostStages == 4);
    if (stages == 4) {
      WaitForCopies<2>();
    } else if (stages == 3) {
      WaitForCopies<1>();
    } else {
      WaitForCopies<0>();
    }
    __syncthreads();
  }

  // Calls body.template operator()<terms>().
  template <DType kType, typename Body>
  static JG_DEVICE void WithTerms(const PanelStages& stages, const Body& body) {
    const bool has_offsets = stages.offset.size > 0;
    if constexpr (kType == DType::kF16) {
      if (stages.row_form == RowForm::kInt8Blocks) {
        if (has_offsets) return body.template operator()<Terms{true, true, false}>();
        return body.template operator()<Terms{false, true, false}>();
      }
      if constexpr (kIsShort) {
        if (stages.row_form == RowForm::kInt8Rows) {
          return body.template operator()<Terms{false, false, true}>();
        }
      }
    }
    if (has_offsets) return body.template operator()<Terms{true, false, false}>();
    body.template operator()<Terms{}>();
  }

  // Only 4-bit elements come in the longest segments. Memory delivers those so fast that the
  // branches of the general rounds would hold it up, so one group of rows has straight code for
  // the usual formats. Returns whether this is one of them.
  template <DType kType>
  static JG_DEVICE bool AddLongSegment(const Params& problem, PanelCursor at, Sums& sums) {
    const PanelStages& stages = problem.stages;
    const auto add = [&]<KnownElements kKnown, Terms kTerms>() {
      JG_UNROLL
      for (int round = 0; round < kPanelSegmentUnits; ++round) {
        PanelWeights weights;
        ReadWeights<kType, kKnown>(problem, at, weights);
        AddPass<kType, kTerms, 1>(stages, at, {0, at.steps, at.rows_left}, 8, weights, sums);
        at.NextRound(1);
      }
    };
    if (stages.passes > 1) return false;
    if (problem.formats.b.element == DType::kE2M1) {
      if (stages.offset.size > 0) return false;
      add.template operator()<KnownElements::kFp4, Terms{}>();
      return true;
    }
    WithTerms<kType>(stages, [&]<Terms kTerms>() {
      // Whole rows are quantised only beside bytes.
      if constexpr (!kTerms.integers)
        add.template operator()<KnownElements::kInt4OrUint4, kTerms>();
    });
    return true;
  }

  // A round takes a pass for each of its units and each piece of a.
  struct Pass {
    int unit;
    int steps;      // Like that of the cursor, but in this piece.
    int rows_left;  // It is 0 in the lanes whose steps belong to another unit, which multiply
                    // zeros.
  };

  template <DType kType, Terms kTerms>
  static JG_DEVICE void AddRound(const PanelStages& stages, const PanelCursor& at, int rows,
                                 const PanelWeights& weights, Sums& sums) {
    Pass pass{0, at.steps, 0};
    JG_NO_UNROLL
    for (int done = 1;; ++done) {
      pass.rows_left = pass.unit == at.own_unit ? at.rows_left : 0;
      AddPass<kType, kTerms, kGroups>(stages, at, pass, rows, weights, sums);
      if (done == stages.passes) break;
      pass.unit = done & (stages.round_units - 1);
      if (pass.unit == 0) pass.steps += stages.piece_bytes;
    }
  }

  template <DType kType, Terms kTerms, int kMostGroups>
  static JG_DEVICE void AddPass(const PanelStages& stages, const PanelCursor& at, const Pass& pass,
                                int rows, const PanelWeights& weights, Sums& sums) {
    const int in_table = at.unit + pass.unit * PanelCursor::kUnitBytes;
    const Quad scales = InShared(InTable<Quad>(PanelTable::kScales, in_table));
    // NOLINTNEXTLINE(misc-const-correctness): it changes for other terms.
    Quad offsets{};
    if constexpr (kTerms.offsets) offsets = InShared(InTable<Quad>(PanelTable::kOffsets, in_table));
    JG_UNROLL
    for (int group = 0; group < kMostGroups; ++group) {
      // Besides saving work, these branches keep the compiler from overlapping more groups than it
      // has registers for.
      if (group > 0 && group % kGroupsAtOnce == 0 && 8 * group >= rows) break;
      const std::byte* first_row = DynamicShared() + 8 * group * stages.row_bytes;
      FourWords x{};
      if (8 * group < pass.rows_left) {
        x = InShared(*reinterpret_cast<const FourWords*>(first_row + pass.steps));
      }
      // NOLINTNEXTLINE(misc-const-correctness): it changes for other terms.
      float row_scales[2] = {};
      if constexpr (kTerms.row_scales) {
        const std::byte* scale = first_row + at.row_scales + 4 * pass.unit;
        row_scales[0] = InShared(*reinterpret_cast<const float*>(scale));
        row_scales[1] = InShared(*reinterpret_cast<const float*>(scale + 4 * stages.row_bytes));
      }
      AddUnit<kType, kTerms>(weights, x, scales, offsets, row_scales, sums[group]);
    }
  }

  template <DType kType, Terms kTerms>
  static JG_DEVICE void AddUnit(const PanelWeights& weights, const FourWords& x, const Quad& scales,
                                const Quad& offsets, const float (&row_scales)[2],
                                float (&sums)[2][4]) {
    constexpr uint32_t kOnes = Twice(kType == DType::kBF16 ? 0x3F80 : 0x3C00);
    const uint32_t ones[] = {kOnes, kOnes, kOnes, kOnes};
    float products[2][4] = {};
    // NOLINTNEXTLINE(misc-const-correctness): it changes for other terms.
    float row_sums[4] = {};
    JG_UNROLL
    for (int mma = 0; mma < 2; ++mma) {
      Mma<kType>(products[0], weights[mma][0], x.at[2 * mma], x.at[2 * mma + 1]);
      Mma<kType>(products[1], weights[mma][1], x.at[2 * mma], x.at[2 * mma + 1]);
      if constexpr (kTerms.offsets) Mma<kType>(row_sums, ones, x.at[2 * mma], x.at[2 * mma + 1]);
    }
    JG_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float product = products[i / 4][i % 4];
      const auto add_to = [&](float sum) {
        if constexpr (kTerms.offsets) sum = fmaf(row_sums[i % 2], offsets.at[i / 2], sum);
        return fmaf(product, scales.at[i / 2], sum);
      };
      float& sum = sums[i / 4][i % 4];
      if constexpr (kTerms.integers) {
        sum = AsFloat(AddSteps(true, AsBits(sum), product));
      } else if constexpr (kTerms.row_scales) {
        sum = fmaf(add_to(0), row_scales[i % 2], sum);
      } else {
        sum = add_to(sum);
      }
    }
  }

  template <typename T>
  static JG_DEVICE T& SpreadAt(const Params& problem, int team, int row, int col, int part) {
    const int stride = problem.stages.cols + kSumPadding;
    const int word = (team * kRows + row) * stride + part * Cols(problem) + col;
    return *reinterpret_cast<T*>(reinterpret_cast<float*>(DynamicShared()) + word);
  }

  // The sums pass through shared memory. That brings those of all teams, and gate and up, to one
  // thread.
  static JG_DEVICE void Spread(const Params& problem, const Sums& sums) {
    const PanelSeat seat(problem, FreshThread());
    const int col = seat.panel_col() + seat.lane() / 4 % 4 * 4;
    JG_UNROLL
    for (int i = 0; i < 2 * kGroups; ++i) {
      const float (&pairs)[2][4] = sums[i / 2];
      const int own = i % 2;
      InShared(SpreadAt<Quad>(problem, seat.team(), 4 * i + seat.lane() % 4, col, seat.part())) = {
          {pairs[0][own], pairs[0][2 + own], pairs[1][own], pairs[1][2 + own]}};
    }
    __syncthreads();
  }

  // Calls visit(row, col, gate or only part, up) for this thread's share of the sums, which it
  // takes as quads, floats or the bits of integers.
  template <typename T, typename Visit>
  static JG_DEVICE void ForEachSum(const Params& problem, const Patch& patch, const Visit& visit) {
    constexpr int kWidth = std::is_same_v<T, Quad> ? 4 : 1;
    const int thread = FreshThread();
    const int row_threads = Cols(problem) / kWidth;
    const int col = thread % row_threads * kWidth;
    JG_NO_UNROLL
    for (int row = thread / row_threads; row < patch.rows && col < patch.cols;
         row += kBlockThreads / row_threads) {
      T first{};
      T second{};
      JG_NO_UNROLL
      for (int team = 0; team < problem.stages.teams; ++team) {
        first = first + InShared(SpreadAt<T>(problem, team, row, col, 0));
        second = second + InShared(SpreadAt<T>(problem, team, row, col, problem.products() - 1));
      }
      visit(row, col, first, second);
    }
  }

  static JG_DEVICE void FinishIntegers(const Params& problem, const Patch& patch,
                                       const Slice& slice) {
    ForEachSum<uint32_t>(problem, patch, [&](int row, int col, uint32_t first, uint32_t second) {
      const Offsets at = problem.n.Advance(problem.m.Advance(patch.at, row), col);
      if (problem.slices == 1) {
        const float scale = problem.tensors.a_scale.Get<float>(at[kAParams]);
        return FinishEncoded(problem, at, {first, second}, scale);
      }
      problem.Partials(slice.index, 0)[at[kSum]] = first;
      if (problem.products() == 2) problem.Partials(slice.index, 1)[at[kSum]] = second;
    });
  }
};

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace jax_gemm::cuda
