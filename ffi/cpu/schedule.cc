#include "cpu/schedule.h"

#include <algorithm>
#include <optional>

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kMaxFewRows = 8;
constexpr int64_t kTinyOperand = 1024;  // Packing this many elements costs next to nothing.
constexpr int64_t kMaxFewCols = 4;
constexpr int64_t kMaxNarrowCols = 48;
constexpr int64_t kFewRowsFloats = 16384;  // The sums that a few-row tile keeps growing.
constexpr int64_t kFewRowsSpanChunks = 16;
constexpr int64_t kMinPairedDepth = 32;  // Below it, joining bfloat16 costs more than it saves.
constexpr int64_t kPackedSpanRows = 32;  // Chunks of rows of A that each panel finds in the cache.

// Weights that few rows use are bound by memory, which delivers whole rows of them fastest. Up to
// these many rows, that matters more than the register tile, and more than the second-level cache.
constexpr int64_t kMaxStreamedRows = 20;
constexpr int64_t kMaxWideBlockRows = 128;
constexpr int64_t kWideBlocks = 4;

constexpr int64_t kMaxGroupCols = 1024;
constexpr int64_t kMaxPassRows = 1024;
constexpr int64_t kSlabStrips = 16;  // A transposed A is read in runs of this many strips.
constexpr int64_t kTailParts = 4;
constexpr int64_t kManyWorkers = 8;
constexpr double kClearlyBetter = 0.96;

// Tiles are shrunk below this only as a last resort.
constexpr int64_t kMinGroupCols = 64;
constexpr int64_t kMinPassRows = 96;

// Waking a thread takes a good part of this many cycles.
constexpr double kCyclesPerWorker = 60'000;

// A sum of the output is split by the shapes alone, so its bits do not depend on the threads.
constexpr int64_t kSumGroupRows = 256;
constexpr int64_t kMaxSharedFloats = int64_t{1} << 18;

// The threads of a pool keep at most this much scratch between them, and each at most a sixteenth.
constexpr int64_t kPoolScratchFloats = (int64_t{28} << 20) / sizeof(float);
constexpr int64_t kMaxL2Bytes = int64_t{1} << 20;

// The smallest multiple of `multiple` that covers `size` in `parts` parts.
int64_t PartSize(int64_t size, int64_t parts, int64_t multiple) {
  return RoundUp(CeilDiv(size, parts), multiple);
}

// Equal parts of at most about `limit`.
int64_t EvenPartSize(int64_t size, int64_t limit, int64_t multiple) {
  return PartSize(size, CeilDiv(size, Max(RoundDown(limit, multiple), multiple)), multiple);
}

// Every six rows decode a packed b anew. Beyond so many, decoding it once into a block is cheaper.
int64_t MaxPackedRows(const Problem& problem) {
  const DType dtype = problem.encoding.b_dtype;
  if (IsFp8(dtype)) return 6;
  if (problem.is_integer()) return 36;
  if (problem.dequantizes_b()) return 12;
  return SizeOf(dtype) == 2 ? 16 : 24;
}

bool SuitsFewRows(const Problem& problem, const Axis& rows, const Axis& cols, Slot streamed,
                  int64_t max_rows = kMaxFewRows) {
  if (problem.outer_k.rank > 0 || problem.k.size == 0 || problem.sums_operand()) return false;
  const bool is_kn = cols.stride[streamed] == 1;
  if (problem.is_wide() && (IsComplex(problem.tensors.a.dtype) || !is_kn)) return false;
  if (problem.encoding.packed) {
    // They multiply a word's padding by 0, and with a zero point that can decode to infinity.
    const bool pads = problem.k.size % StepsPerWord(problem.encoding.b_dtype) != 0;
    return rows.size <= MaxPackedRows(problem) && !(pads && problem.dequantizes_b());
  }
  // Of the quantised forms, the other few-row kernels read only int8 that is scaled afterwards.
  if (problem.is_encoded() &&
      (problem.encoding.b_dtype != DType::kS8 || problem.is_integer() || problem.dequantizes_b()))
    return false;
  // Sweeping a narrow [K,N] is mostly overhead, and pays only where the threads then share K.
  const bool is_deep = problem.batch.rank == 0 && problem.k.size > kFewRowsSpanChunks * kMaxChunk;
  if (is_kn && cols.size <= kMaxNarrowCols && problem.k.size > kMaxNarrowCols && !is_deep)
    return false;
  const bool is_tiny = cols.size * problem.k.size <= kTinyOperand;
  return rows.size <= (is_tiny ? kMaxFewRows / 2 : max_rows) &&
         (is_kn || problem.k.stride[streamed] == 1);
}

int64_t ChunkOf(const Problem& problem, int64_t depth) {
  int64_t most = problem.is_integer() ? kMaxChunkSteps : kMaxChunk;
  if (problem.tensors.a.dtype == DType::kC128) most /= 2;
  return Min(EvenPartSize(depth, most, kPanel), depth);
}

// A block of packed B takes half of the second-level cache. One of doubles takes all of it: with
// half as many columns, reading A twice as often would cost more.
int64_t BlockCols(const Problem& problem, Lane lane, int64_t chunk, int64_t l2_bytes) {
  const DType dtype = problem.tensors.a.dtype;
  int64_t bytes = problem.is_integer() ? 2 * RoundUp(chunk, 4) : chunk * SizeOf(DType::kF32);
  if (lane == Lane::kFourBytes) bytes /= 2;
  if (IsComplex(dtype)) bytes *= 4;
  return Min(l2_bytes, kMaxL2Bytes) / 2 / bytes;
}

bool IsAccumulator(const Tensor& tensor) {
  return tensor.dtype == DType::kF32 || IsWide(tensor.dtype);
}

bool PacksA(const Problem& problem) {
  return !IsAccumulator(problem.tensors.a) || problem.k.stride[kA] != 1 || problem.outer_k.rank > 0;
}

class Scheduler {
 public:
  Scheduler(const Problem& problem, Path path, const Kernels& kernels, const Resources& resources)
      : problem_(problem),
        kernels_(kernels),
        resources_(resources),
        col_multiple_(Max(kernels.tile_cols / ElementFloats(problem), kPanel)) {
    s_.path = path;
    s_.lane = LaneOf(problem, path, kernels);
    s_.tile_rows = ArithmeticOf(s_.lane, kernels).tile_rows;
  }

  Schedule Make() {
    ChooseBlocks();
    const double cycles = Cycles(s_.rows, s_.cols) * static_cast<double>(problem_.batch.size());
    s_.workers = Workers(problem_, resources_, cycles);
    if (s_.workers > 1) {
      SplitK();
      SplitForWorkers();
    }
    FitScratch();
    MakeTasks();
    return s_;
  }

  Schedule MakeTiles(int64_t block_cols, double tile_cycles) {
    ChooseBlocks(block_cols);
    Cuts cuts{s_.row_groups(), s_.col_groups()};
    while (Cycles(s_.group_rows, s_.group_cols) > tile_cycles && Cut(s_, cuts)) {
    }
    FitScratch();
    s_.tiles = s_.row_groups() * s_.col_groups();
    return s_;
  }

 private:
  struct Cuts {
    int64_t rows;
    int64_t cols;
  };

  bool blocked() const { return s_.path == Path::kBlocked; }
  // B is then read fastest in whole rows, so its columns are the last thing to cut.
  bool streams_rows() const {
    return !blocked() && problem_.n.stride[kB] == 1 && !problem_.encoding.packed;
  }
  bool sums_output() const { return problem_.epilogue.sum_of == SumOf::kOutput; }

  double Cycles(int64_t rows, int64_t cols) const {
    return cpu::Cycles(problem_, kernels_, rows, cols, problem_.depth());
  }

  void ChooseBlocks(std::optional<int64_t> block_cols = std::nullopt) {
    const Tensors& tensors = problem_.tensors;
    const int64_t depth = Max<int64_t>(problem_.depth(), 1);
    s_.sums_columns = s_.lane == Lane::kFourBytes &&
                      (tensors.a_zero_point.present || tensors.a.dtype != kernels_.bytes->a_dtype);
    s_.is_complex = IsComplex(tensors.a.dtype);
    s_.width = ElementFloats(problem_);
    s_.chunk = ChunkOf(problem_, depth);
    const int64_t span_chunks =
        problem_.encoding.packed ? CeilDiv(kPackedSpanRows, problem_.m.size) : kFewRowsSpanChunks;
    s_.span = blocked() ? s_.chunk : Min(s_.chunk * span_chunks, depth);
    s_.sums_in_output = blocked() && IsAccumulator(tensors.out[0]) && !problem_.is_in_place() &&
                        problem_.products() == 1 && IsFloat(problem_.encoding.b_dtype) &&
                        !tensors.a_scale.present &&
                        (problem_.n.stride[kOut] == 1 || problem_.n.size == 1);
    s_.rows = problem_.folded.size() * problem_.m.size;
    s_.cols = problem_.n.size;

    const int64_t cols = block_cols.value_or(
        Min(BlockCols(problem_, s_.lane, s_.chunk, resources_.l2_bytes), kMaxGroupCols) /
        problem_.products());
    const int64_t few_rows_cols = kFewRowsFloats / s_.width / problem_.m.size / problem_.products();
    s_.group_cols = EvenPartSize(s_.cols, blocked() ? cols : few_rows_cols, col_multiple_);
    s_.packs_a = PacksA(problem_) || (!blocked() && problem_.encoding.packed);
    s_.pass_rows = problem_.m.size;
    if (keeps_products()) {
      s_.pass_rows = EvenPartSize(s_.pass_rows, kMaxPassRows, s_.tile_rows);
    }
    s_.k_parts = 1;
    s_.slab_rows = s_.tile_rows * (problem_.k.stride[kA] == 1 ? 1 : kSlabStrips);

    s_.group_rows = s_.rows;
    if (sums_output()) {
      const int64_t floats = SumSize(problem_) * problem_.outputs();
      const int64_t groups = Min(CeilDiv(s_.rows, kSumGroupRows), kMaxSharedFloats / floats);
      s_.group_rows = CeilDiv(s_.rows, Max<int64_t>(groups, 1));
      if (s_.row_groups() > 1) s_.shared_floats = RoundUp(s_.row_groups() * floats, kPanel);
    }
  }

  // Whether a whole pass of products waits in scratch for the next chunk.
  bool keeps_products() const {
    return blocked() && !s_.sums_in_output && s_.chunk < problem_.depth();
  }

  void SplitK() {
    if (!streams_rows() || sums_output() || problem_.batch.rank > 0 || s_.width > 1) return;
    const int64_t chunks = CeilDiv(problem_.depth(), s_.chunk);
    const int64_t floats = chunks * problem_.products() * s_.rows * s_.share_stride();
    if (chunks == 1 || floats > kMaxSharedFloats) return;
    s_.k_parts = chunks;
    s_.span = s_.chunk;
    s_.shared_floats = floats;
  }

  void MeasureWorker() {
    const int64_t products = problem_.products();
    s_.pass_rows = Min(s_.pass_rows, s_.group_rows);
    int64_t a_rows = Min(s_.slab_rows, s_.pass_rows);
    int64_t product_rows = s_.sums_in_output ? 0 : s_.tile_rows * products;
    if (keeps_products()) product_rows = s_.pass_rows * products;
    if (!blocked()) {
      a_rows = s_.pass_rows + (s_.sums_columns ? 1 : 0);
      product_rows = a_rows * (products + 1);
    }
    s_.worker = {
        .a = s_.packs_a ? a_rows * s_.a_stride() : 0,
        .b = blocked() ? s_.group_cols * s_.width / kPanel * s_.panel_stride() * products : 0,
        .products = product_rows * s_.product_stride(),
        .sums = problem_.tensors.sum[0].present ? problem_.outputs() * s_.group_cols : 0,
        .column_sums = blocked() && s_.sums_columns ? products * s_.product_stride() : 0};
  }

  // Halves the longer side of a tile, but not below these sizes. Returns whether it could.
  bool ShrinkTile(int64_t min_rows, int64_t min_cols) {
    const bool can_narrow = s_.group_cols > min_cols;
    const bool can_shorten = keeps_products() && s_.pass_rows > min_rows;
    if (can_shorten && (s_.pass_rows >= s_.group_cols || !can_narrow)) {
      s_.pass_rows = PartSize(s_.pass_rows, 2, s_.tile_rows);
    } else if (can_narrow) {
      s_.group_cols = PartSize(s_.group_cols, 2, Min(col_multiple_, min_cols));
    }
    return can_shorten || can_narrow;
  }

  bool ShrinkPackedA() {
    const bool can_shrink = s_.span > s_.chunk || s_.slab_rows > s_.tile_rows;
    s_.span = Min(s_.span, PartSize(s_.span, 2, s_.chunk));
    s_.slab_rows = PartSize(s_.slab_rows, 2, s_.tile_rows);
    return can_shrink;
  }

  void FitScratch() {
    const int64_t limit = kPoolScratchFloats / Max<int64_t>(resources_.threads, 16);
    MeasureWorker();
    while (s_.worker.total() > limit &&
           (ShrinkTile(kMinPassRows, kMinGroupCols) || ShrinkPackedA() ||
            ShrinkTile(s_.tile_rows, kPanel / s_.width))) {
      MeasureWorker();
    }
  }

  // Adds one cut to the rows or to the columns. Returns whether it could.
  bool Cut(Schedule& s, Cuts& cuts) const {
    const bool can_shorten = blocked() && !sums_output() && s.group_rows > s_.tile_rows;
    const bool can_narrow = s.group_cols > col_multiple_;
    // More row groups pack B more often, and more column blocks read A more often, for less.
    if (can_shorten && (s.group_rows > 2 * s.group_cols || !can_narrow)) {
      s.group_rows = PartSize(s.rows, ++cuts.rows, s_.tile_rows);
    } else if (can_narrow) {
      s.group_cols = PartSize(s.cols, ++cuts.cols, col_multiple_);
    }
    return can_shorten || can_narrow;
  }

  int64_t matrices() const { return problem_.batch.size() * s_.k_parts; }

  double Makespan(const Schedule& s) const {
    const int64_t rounds = CeilDiv(matrices() * s.row_groups() * s.col_groups(), s.workers);
    return static_cast<double>(rounds) * Cycles(s.group_rows, s.group_cols);
  }

  // Makes the tiles smaller step by step, and keeps the size with which the workers finish first.
  void SplitForWorkers() {
    const Schedule uncut = s_;
    Schedule trial = s_;
    Cuts cuts{trial.row_groups(), trial.col_groups()};
    while (matrices() * cuts.rows * cuts.cols < 8 * s_.workers && Cut(trial, cuts)) {
      if (Makespan(trial) < Makespan(s_)) s_ = trial;
    }
    if (blocked() && s_.workers >= kManyWorkers) TryOneTileEach(uncut);
  }

  // Those steps can miss the grids with a tile for each worker. These may split a register tile, so
  // one has to be clearly better.
  void TryOneTileEach(Schedule trial) {
    double best = kClearlyBetter * Makespan(s_);
    for (int64_t cuts = trial.col_groups(); matrices() * cuts <= s_.workers; ++cuts) {
      trial.group_cols = PartSize(s_.cols, cuts, kPanel);
      if (!sums_output()) {
        const int64_t row_cuts = s_.workers / (matrices() * trial.col_groups());
        trial.group_rows = PartSize(s_.rows, row_cuts, s_.tile_rows);
      }
      if (Makespan(trial) < best) {
        best = Makespan(trial);
        s_ = trial;
      }
    }
  }

  void MakeTasks() {
    s_.tiles = matrices() * s_.row_groups() * s_.col_groups();
    const double cycles = Cycles(s_.group_rows, s_.group_cols);
    s_.tiles_per_task = static_cast<int64_t>(Max(kCyclesPerTask / cycles, 1.0));
    s_.workers = Min(s_.workers, s_.tiles);
    s_.tail_cols = Max(PartSize(s_.group_cols, kTailParts, col_multiple_), kMinGroupCols);
    if (s_.workers > 1 && s_.tiles_per_task == 1 && !streams_rows()) s_.tail_tiles = s_.workers;
  }

  const Problem& problem_;
  const Kernels& kernels_;
  const Resources& resources_;
  const int64_t col_multiple_;
  Schedule s_{};
};

}  // namespace

Lane LaneOf(const Problem& problem, Path path, const Kernels& kernels) {
  const Tensors& t = problem.tensors;
  const DType b_dtype = problem.is_encoded() ? problem.encoding.b_dtype : t.b[0].dtype;
  if (problem.is_integer()) {
    const bool is_plain = b_dtype == DType::kS8 && !t.b_zero_point[0].present;
    return is_plain && kernels.bytes != nullptr ? Lane::kFourBytes : Lane::kTwoInt16;
  }
  const bool is_bf16 = t.a.dtype == DType::kBF16 && b_dtype == DType::kBF16;
  const bool pays = path == Path::kBlocked && problem.depth() >= kMinPairedDepth;
  return is_bf16 && pays && kernels.pairs != nullptr ? Lane::kTwoBf16 : Lane::kFloat;
}

const Arithmetic& ArithmeticOf(Lane lane, const Kernels& kernels) {
  if (lane == Lane::kFourBytes) return kernels.bytes->arithmetic;
  return lane == Lane::kTwoInt16 ? kernels.integers : kernels.floats;
}

Tile Schedule::TileAt(int64_t index) const {
  const int64_t col = index % col_groups() * group_cols;
  index /= col_groups();
  const int64_t k_part = index % k_parts;
  index /= k_parts;
  const int64_t group = index % row_groups();
  return {.batch = index / row_groups(),
          .row_group = group,
          .k_part = k_part,
          .row_begin = group * group_rows,
          .row_end = Min((group + 1) * group_rows, rows),
          .col_begin = col,
          .col_end = Min(col + group_cols, cols)};
}

Path ChoosePath(Problem& problem) {
  // Doubles have no few-row kernel for [N,K], but the blocked one reads an A with contiguous rows
  // in place.
  if (problem.tensors.a.dtype == DType::kF64 && problem.m.size <= kMaxFewCols &&
      problem.m.size < problem.n.size && problem.k.stride[kB] == 1) {
    Transpose(problem);
  }
  if (problem.n.size <= kMaxFewCols && problem.n.size < problem.m.size && CanTranspose(problem) &&
      SuitsFewRows(problem, problem.n, problem.m, kA)) {
    Transpose(problem);
  }
  return SuitsFewRows(problem, problem.m, problem.n, kB) ? Path::kFewRows : Path::kBlocked;
}

double Cycles(const Problem& problem, const Kernels& kernels, int64_t rows, int64_t cols,
              int64_t depth) {
  const auto m = static_cast<double>(rows);
  const auto n = static_cast<double>(RoundUp(cols * ElementFloats(problem), kernels.lanes) *
                                     problem.products());
  if (IsComplex(problem.tensors.a.dtype)) depth *= 2;
  const double multiply = m * n / static_cast<double>(2 * kernels.lanes);
  const double read = 0.5 * n + (PacksA(problem) ? 0.5 : 0.25) * m;
  return (multiply + read) * static_cast<double>(depth) + m * n + 200;
}

int64_t Workers(const Problem& problem, const Resources& resources, double cycles) {
  const int64_t threads =
      Min<int64_t>(resources.threads, problem.hints.sm_count.value_or(INT32_MAX));
  return static_cast<int64_t>(
      std::clamp(cycles / kCyclesPerWorker, 1.0, static_cast<double>(Max<int64_t>(threads, 1))));
}

GroupTile ChooseGroupTile(const Problem& grouped, const Kernels& kernels, int64_t l2_bytes) {
  const AverageGroup average = Average(grouped);
  const Lane lane = LaneOf(grouped, Path::kBlocked, kernels);
  const int64_t block_cols = BlockCols(grouped, lane, ChunkOf(grouped, average.k), l2_bytes);
  const bool streams = grouped.n.stride[kB] == 1 && average.m <= kMaxWideBlockRows &&
                       average.n * grouped.products() > block_cols;
  const int64_t cols = Min(block_cols * (streams ? kWideBlocks : 1), kMaxGroupCols);
  return {
      .few_rows = streams ? kMaxStreamedRows : kMaxFewRows,
      .cols = EvenPartSize(average.n, cols / grouped.products(), Max(kernels.tile_cols, kPanel))};
}

Schedule MakeTiles(const Problem& group, const GroupTile& tile, const Kernels& kernels,
                   const Resources& resources, double tile_cycles) {
  const bool is_few = SuitsFewRows(group, group.m, group.n, kB, tile.few_rows);
  return Scheduler(group, is_few ? Path::kFewRows : Path::kBlocked, kernels, resources)
      .MakeTiles(tile.cols, tile_cycles);
}

Schedule MakeSchedule(const Problem& problem, Path path, const Kernels& kernels,
                      const Resources& resources) {
  return Scheduler(problem, path, kernels, resources).Make();
}

}  // namespace jax_gemm::cpu
