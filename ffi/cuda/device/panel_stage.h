// The way of packed weights, their parameters and the rows of a from global memory, through a stage
// in shared memory, into mma fragments. PanelStages says what a stage holds.
//
// b is the first factor of each mma, so that few rows of a waste little. A warp has two panels, and
// each of its lanes four adjacent columns of one. With a gate, the second panel is up's. Any order
// of K will do if both factors keep it, so of a round's 32 steps a lane takes eight in a row.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/device/half_pairs.h"
#include "cuda/device/line.h"
#include "cuda/intrinsics/sm80.h"
#include "cuda/kernels/encoded_panels.h"

namespace jax_gemm::cuda {

// Offsets in shared memory and along K are worked out in 32 bits, which are faster and enough.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)

// Where a thread stands in its block's tile.
class PanelSeat {
 public:
  JG_DEVICE PanelSeat(const PanelProblem& problem, int thread)
      : problem_(problem), thread_(thread) {}

  JG_DEVICE int thread() const { return thread_; }
  JG_DEVICE int lane() const { return thread_ % kWarpThreads; }
  JG_DEVICE int warp() const { return thread_ / kWarpThreads; }
  JG_DEVICE int team() const { return warp() >> problem_.stages.team_shift; }
  JG_DEVICE int in_team() const { return thread_ & (problem_.stages.cols - 1); }

  // Half of a warp copies, decodes and multiplies each of its panels.
  JG_DEVICE int panel() const { return lane() / 16; }
  JG_DEVICE int part() const { return problem_.products() == 2 ? panel() : 0; }
  JG_DEVICE int panel_col() const {
    return problem_.products() == 2 ? in_team() / kWarpThreads * 16 : in_team() / 16 * 16;
  }

  // The number of a chunk among the warp's words of b. It has one word of four columns. The places
  // of each eight chunks are permuted, so that no read of 4-bit or 8-bit elements meets a bank
  // twice.
  // This is linear: the place of word x ^ y is that of x, exclusive-or the Distance of y.
  JG_DEVICE int PlaceOfWord(int word, int quad) const {
    return (panel() * 16 + quad) ^ Distance(word);
  }
  static JG_INLINE constexpr int Distance(int word) {
    return (word >> 2) * kWarpThreads + (((word & 3) * 4) ^ (word & 6));
  }

 private:
  const PanelProblem& problem_;
  int thread_;
};

// One thread's share of its team's copies, from one segment of K on. Whatever lies past K or N
// arrives as zeros.
class PanelCopier {
 public:
  JG_DEVICE PanelCopier(const PanelProblem& problem, const Patch& patch, const PanelSeat& seat,
                        int segment)
      : problem_(problem), thread_(seat.thread()), k_(segment * problem.stages.segment_steps) {
    const PanelStages& stages = problem.stages;
    const bool exists = seat.panel_col() < patch.cols;
    const int own = seat.lane() / 4 % 4;  // A word of each pass, and a unit.
    const auto start = [&](Slot slot) {
      return patch.at[slot] + seat.panel_col() * problem.n.stride[slot];
    };

    const int word = segment * stages.rounds * stages.bits;
    b_ = problem.tensors.b[seat.part()].data + 4 * start(kB) +
         (word * kWordBytes + seat.lane() % 16 * kChunkBytes);
    words_left_ = exists ? stages.words - word - own : 0;
    b_place_ = seat.warp() * stages.warp_bytes + seat.PlaceOfWord(own, thread_ % 4) * kChunkBytes;

    const int row = seat.in_team() >> stages.chunk_shift;
    const int chunk = seat.in_team() - (row << stages.chunk_shift);
    a_ = problem.tensors.a.data +
         2 * (patch.at[kA] - problem.window_begin + row * problem.m.stride[kA]) +
         (segment * stages.segment_stride + chunk * kChunkBytes);
    rows_left_ = patch.rows - row;
    a_step_ = chunk * kRunSteps;
    a_place_ = stages.a_at + seat.team() * stages.team_bytes + row * stages.row_bytes +
               chunk * kChunkBytes;

    unit_step_ = own * stages.unit_steps;
    if (!exists || unit_step_ >= stages.segment_steps) unit_step_ = kMaxPanelDepth;
    const auto first = [&](const ParameterCopy& copy, int64_t at) {
      return copy.data[seat.part()] +
             (at * copy.size + (copy.size > 0 ? thread_ % 4 * kChunkBytes : 0));
    };
    const int64_t at = start(kBParams);
    scales_ = first(stages.scale, at);
    if (stages.has_only_scales) return;
    zero_points_ = first(stages.zero_point, at);
    offsets_ = first(stages.offset, at);
    if (!problem.formats.b.has_outer_blocks()) return;
    const int64_t outer_at = problem.formats.b.OuterAt(at);
    outer_scales_ = first(stages.outer_scale, outer_at);
    outer_offsets_ = first(stages.outer_offset, outer_at);
  }

  // Starts to copy the segment into a stage, and moves on to the team's next one.
  JG_DEVICE void CopyNext(std::byte* stage) {
    const PanelStages& stages = problem_.stages;
    const int steps_left = static_cast<int>(problem_.k.size) - k_;
    if (steps_left <= 0) return;
    CopyWords(stage);
    CopyRows(stage, a_step_ < steps_left);
    const auto copy = [&](const ParameterCopy& parameter, const std::byte* first) {
      CopyParameter(parameter, stage, first, unit_step_ < steps_left);
    };
    copy(stages.scale, scales_);
    if (!stages.has_only_scales) {
      copy(stages.zero_point, zero_points_);
      copy(stages.offset, offsets_);
      copy(stages.outer_scale, outer_scales_);
      copy(stages.outer_offset, outer_offsets_);
    }
    k_ += stages.stage_steps;
    words_left_ -= stages.stage_words;
    b_ += stages.stage_words * kWordBytes;
    a_ += stages.teams * stages.segment_stride;
  }

 private:
  static constexpr int kWordBytes = 4 * kPanel;  // Of all of a panel's columns.
  static constexpr int kMostPasses = 4;

  // A pass copies four words of each column.
  JG_DEVICE void CopyWords(std::byte* stage) const {
    JG_UNROLL
    for (int pass = 0; pass < kMostPasses; ++pass) {
      if (pass >= 2 && pass * kPanelWarpPassBytes >= problem_.stages.warp_bytes) break;
      const int distance = PanelSeat::Distance(4 * pass) * kChunkBytes;
      CopyAsync(stage + (b_place_ ^ distance % kPanelWarpPassBytes) + pass * kPanelWarpPassBytes,
                b_ + 4 * pass * kWordBytes, 4 * pass < words_left_);
    }
  }

  // Rows past the patch keep what they held.
  JG_DEVICE void CopyRows(std::byte* stage, bool inside) const {
    const PanelStages& stages = problem_.stages;
    const int pass_rows = stages.cols >> stages.chunk_shift;
    const std::byte* from = a_;
    std::byte* to = stage + a_place_;
    JG_NO_UNROLL
    for (int rows = rows_left_; rows > 0; rows -= pass_rows) {
      const auto copy = [&](int byte) { CopyAsync(to + byte, from + byte, inside); };
      copy(0);
      if (stages.row_form == RowForm::kThirds) {
        copy(stages.piece_bytes);
        copy(2 * stages.piece_bytes);
      } else if (stages.row_form == RowForm::kInt8Blocks && a_step_ == 0) {
        copy(stages.piece_bytes);
      }
      if (rows <= pass_rows) break;
      from += 2 * pass_rows * problem_.m.stride[kA];
      to += pass_rows * stages.row_bytes;
    }
  }

  // Each four lanes have one unit of one panel, whose parameters fill `size` chunks.
  JG_DEVICE void CopyParameter(const ParameterCopy& copy, std::byte* stage, const std::byte* first,
                               bool inside) const {
    if (thread_ % 4 >= copy.size) return;
    const auto block = static_cast<uint32_t>(
        uint64_t{static_cast<uint32_t>(k_ + unit_step_) / 8} * copy.block_reciprocal >> 32);
    CopyAsync(stage + copy.at + (thread_ / 4 * copy.size + thread_ % 4) * kChunkBytes,
              first + block * copy.size * kChunkBytes, inside);
  }

  const PanelProblem& problem_;
  int thread_;
  int k_;

  // A place is in bytes from the start of a stage, and a step counts from that of a segment.
  const std::byte* b_;
  int words_left_;
  int b_place_;
  const std::byte* a_;
  int rows_left_;
  int a_step_;
  int a_place_;
  int unit_step_;  // It lies past any K if this lane has no unit.

  // Those of the first block.
  const std::byte* scales_;
  const std::byte* zero_points_ = nullptr;
  const std::byte* offsets_ = nullptr;
  const std::byte* outer_scales_ = nullptr;
  const std::byte* outer_offsets_ = nullptr;
};

// One word for each of a lane's columns.
using FourWords = Run<uint32_t, 4>;

// The decoded parameters lie in these tables, each of which has a chunk for each thread.
enum class PanelTable : uint8_t { kScales, kZeroPoints, kOffsets };

// `place` is in bytes from the start of shared memory, and leads to the chunk in the first table.
template <typename T>
JG_DEVICE T& InTable(PanelTable table, int place) {
  return *reinterpret_cast<T*>(DynamicShared() + place +
                               static_cast<int>(table) * kPanelBlockPassBytes);
}

// Decodes the parameters of a warp's segment. Each lane decodes those of four columns and one unit,
// once a stage, so that the rounds need not know how they were stored.
template <DType kType>
class PanelParameters {
 public:
  JG_DEVICE PanelParameters(const PanelProblem& problem, const PanelSeat& seat)
      : problem_(problem), seat_(seat) {}

  // Sets those that do not change along K. The scales of whole columns are left to whatever
  // finishes sums of integers or adds slices.
  JG_DEVICE void Start(const Patch& patch) const {
    Quad scales = RunMath<4>::Splat(1);
    Quad zero_points{};
    if (!problem_.formats.b.has_blocks()) {
      const Tensor& scale = problem_.tensors.b_scale[seat_.part()];
      const bool applies = scale.present && problem_.slices == 1 && !problem_.is_integer();
      JG_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int col = Min(seat_.panel_col() + seat_.lane() % 4 * 4 + i, patch.cols - 1);
        const int64_t at = patch.at[kBParams] + col * problem_.n.stride[kBParams];
        if (applies) scales.at[i] = scale.Get<float>(at);
        zero_points.at[i] =
            static_cast<float>(ZeroPointAt(problem_.tensors.b_zero_point[seat_.part()], at));
      }
    }
    InShared(Own<Quad>(kScales)) = scales;
    InShared(Own<FourWords>(kZeroPoints)) = AsSubtrahends(zero_points);
  }

  JG_DEVICE void Decode(const std::byte* stage) const {
    const PanelStages& stages = problem_.stages;
    if (stages.scale.size > 0) {
      InShared(Own<Quad>(kScales)) = InTwoLevels(stages.scale, stages.outer_scale, stage);
    }
    if (!stages.has_only_scales && stages.offset.size > 0) {
      InShared(Own<Quad>(kOffsets)) = InTwoLevels(stages.offset, stages.outer_offset, stage);
    }
    if (!stages.has_only_scales && stages.zero_point.size > 0) {
      InShared(Own<FourWords>(kZeroPoints)) = AsSubtrahends(Stored(stages.zero_point, stage));
    }
    SyncWarp();
  }

 private:
  using enum PanelTable;

  template <typename T>
  JG_DEVICE T& Own(PanelTable table) const {
    return InTable<T>(table, problem_.stages.ring_bytes + seat_.thread() * kChunkBytes);
  }

  JG_DEVICE Quad Stored(const ParameterCopy& copy, const std::byte* stage) const {
    const auto read = [&]<int kBits>() {
      const auto* all = reinterpret_cast<const Words<kBits, 4>*>(stage + copy.at);
      const Words<kBits, 4> own = InShared(all[seat_.thread()]);
      return DecodeParameters<kBits, 4>(copy.dtype, own);
    };
    if (copy.size == 2) return read.template operator()<16>();
    return copy.size == 1 ? read.template operator()<8>() : read.template operator()<32>();
  }

  JG_DEVICE Quad InTwoLevels(const ParameterCopy& inner, const ParameterCopy& outer,
                             const std::byte* stage) const {
    const Quad values = Stored(inner, stage);
    return outer.size > 0 ? values * Stored(outer, stage) : values;
  }

  // The pairs that IntegerPairs::Decode subtracts.
  JG_DEVICE FourWords AsSubtrahends(const Quad& zero_points) const {
    const DType element = problem_.formats.b.element;
    const int bits = problem_.stages.bits;
    const uint32_t zero = bits == 8   ? IntegerPairs<kType, 8>(element == DType::kS8).ZeroPoint(0)
                          : bits == 6 ? IntegerPairs<kType, 6>(false).ZeroPoint(32)
                                      : IntegerPairs<kType, 4>(element == DType::kS4).ZeroPoint(0);
    FourWords pairs;
    JG_UNROLL
    for (int i = 0; i < 4; ++i) {
      pairs.at[i] = SubtractPairs<kType>(zero, PairOf<kType>(-zero_points.at[i]));
    }
    return pairs;
  }

  const PanelProblem& problem_;
  PanelSeat seat_;
};

// The first factors of one round: [mma along K][pair of a lane's columns][register].
using PanelWeights = uint32_t[2][2][4];

// Where a lane reads in one round, in bytes from the start of shared memory.
struct PanelCursor {
  static constexpr int kUnitBytes = 4 * kChunkBytes;  // In a table.

  // At the first round of the first stage. Lane 4g + t reads row g / 2 + g % 2 * 4 of each eight,
  // and so has the sums of rows t and t + 4. In that order no read meets a bank twice.
  JG_DEVICE PanelCursor(const PanelStages& stages, const Patch& patch, const PanelSeat& seat)
      : own(seat.lane() % 4) {
    const int quad = seat.lane() / 4 % 4;
    const int row = seat.lane() / 8 + seat.lane() / 4 % 2 * 4;
    const int team_rows = stages.a_at + seat.team() * stages.team_bytes;
    words = seat.warp() * stages.warp_bytes;
    word_place = seat.PlaceOfWord(stages.bits == 6 ? 0 : own * stages.bits / 4, quad) * kChunkBytes;
    unit = stages.ring_bytes + (seat.thread() / 16 * 16 + quad) * kChunkBytes;
    own_unit = stages.round_units == 1 ? 0 : own / 2;
    steps = team_rows + row * stages.row_bytes + own * kChunkBytes;
    row_scales = team_rows + own * stages.row_bytes + stages.piece_bytes;
    rows_left = patch.rows - row;
  }

  JG_DEVICE PanelCursor InStage(int stage) const {
    PanelCursor cursor = *this;
    cursor.words += stage;
    cursor.steps += stage;
    cursor.row_scales += stage;
    return cursor;
  }

  JG_DEVICE void NextRound(int round_units) {
    ++round;
    unit += round_units * kUnitBytes;
    steps += 4 * kChunkBytes;
    row_scales += 4 * round_units;
  }

  int own;  // Which eight of the round's steps the lane has.
  int round = 0;
  int words;       // The warp's first.
  int word_place;  // From there.
  int unit;        // The round's first, in the first table.
  int own_unit;    // Which of the round's units has the lane's steps.
  int steps;       // Of a, in the lane's first row.
  int row_scales;  // Of the first unit and of the lane's first row of sums.
  int rows_left;   // From the lane's first row on.
};

// What a loop has been compiled for.
enum class KnownElements : uint8_t { kNone, kInt4OrUint4, kFp4 };

// Decodes a lane's elements of one round, less their zero points and without their scales.
template <DType kType, KnownElements kKnown>
JG_DEVICE void ReadWeights(const PanelProblem& problem, const PanelCursor& at, PanelWeights& to) {
  const DType element = problem.formats.b.element;
  constexpr bool kIsKnown = kKnown != KnownElements::kNone;
  const auto read = [&](int word) {
    const int place = at.words + (at.word_place ^ PanelSeat::Distance(word) * kChunkBytes);
    return InShared(*reinterpret_cast<const FourWords*>(DynamicShared() + place));
  };
  // pair_of(col, i) has steps 2i and 2i + 1 of the lane's eight.
  const auto fill = [&](const auto& pair_of) {
    JG_UNROLL
    for (int i = 0; i < 16; ++i) {
      to[i % 4 / 2][i / 8][i % 2 * 2 + i / 4 % 2] = pair_of(i / 4, i % 4);
    }
  };
  const auto fill_integers = [&](const auto& pairs, const auto& stored_of) {
    const int unit = at.unit + at.own_unit * PanelCursor::kUnitBytes;
    const FourWords zero_points = InShared(InTable<FourWords>(PanelTable::kZeroPoints, unit));
    fill([&](int col, int i) { return pairs.Decode(stored_of(col, i), zero_points.at[col]); });
  };
  const auto interleave = [](uint32_t even, uint32_t odd, int i) {
    return PickBytes(even, odd, 0x0400 + 0x0101 * i);
  };

  if (kIsKnown || problem.stages.bits == 4) {
    const FourWords words = read(4 * at.round);
    if (kIsKnown ? kKnown == KnownElements::kFp4 : element == DType::kE2M1) {
      return fill([&](int col, int i) { return Fp4Pairs<kType>(words.at[col], i / 2).at[i % 2]; });
    }
    fill_integers(IntegerPairs<kType, 4>(element == DType::kS4),
                  [&](int col, int i) { return interleave(words.at[col], words.at[col] >> 4, i); });
  } else if (problem.stages.bits == 8) {
    const FourWords words[] = {read(8 * at.round), read(8 * at.round + 1)};
    if (element == DType::kE4M3) {
      return fill([&](int col, int i) {
        return Fp8Pair<kType, DType::kE4M3>(words[i / 2].at[col], i % 2);
      });
    }
    fill_integers(IntegerPairs<kType, 8>(element == DType::kS8), [&](int col, int i) {
      return PickBytes(words[i / 2].at[col], 0, i % 2 == 0 ? 0x4140 : 0x4342);
    });
  } else {
    const int first = 6 * at.round + (at.own >> 1) * 3;
    const FourWords low = read(first + (at.own & 1));
    const FourWords high = read(first + 2);
    fill_integers(IntegerPairs<kType, 6>(false), [&](int col, int i) {
      constexpr uint32_t kNibbles = 0x0F0F0F0FU;
      const uint32_t tops = high.at[col] >> (at.own & 1) * 4;
      return interleave(MaskAndFlip(low.at[col], kNibbles, tops << 4 & ~kNibbles),
                        MaskAndFlip(low.at[col] >> 4, kNibbles, tops << 2 & ~kNibbles), i);
    });
  }
}

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace jax_gemm::cuda
