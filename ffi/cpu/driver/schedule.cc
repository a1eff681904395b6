#include "cpu/driver/schedule.h"

#include <algorithm>
#include <optional>

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kFewRowsFloats = 16384;  // The sums that a few-row tile keeps growing.
constexpr int64_t kFewRowsSpanChunks = 16;
constexpr int64_t kPackedSpanRows = 32;  // Chunks of rows of A that each panel finds in the cache.

// Weights that few rows use are bound by memory, which delivers whole rows of them fastest. Up to
// these many rows, that matters more than the register tile, and more than the second-level cache.
constexpr int64_t kMaxStreamedRows = 20;
constexpr int64_t kMaxWideBlockRows = 128;
constexpr int64_t kWideBlocks = 4;

// With more rows, waiting for a block of b is a negligible part of the work on it. A b of fewer
// elements is likely to be in the cache.
constexpr int64_t kMaxLookaheadRows = 256;
constexpr int64_t kMinLookaheadElements = 1 << 16;

constexpr int64_t kMaxTileWidth = 1024;
constexpr int64_t kMaxPassRows = 1024;
constexpr int64_t kSlabStrips = 16;  // A transposed A is read in runs of this many strips.
constexpr int64_t kTailParts = 4;
// Cutting up a briefer tile of few rows costs more in restarted streams than it evens out.
constexpr double kBriefTileCycles = 500'000;
constexpr int64_t kManyWorkers = 8;
constexpr double kClearlyBetter = 0.96;

// Tiles are shrunk below this only as a last resort.
constexpr int64_t kMinTileWidth = 64;
constexpr int64_t kMinPassRows = 96;

// Waking a thread takes a good part of this many cycles.
constexpr double kCyclesPerWorker = 60'000;
// So many are worth sharing with a thread that is awake.
constexpr double kCyclesToShare = 20'000;

// XLA's steps on a result of up to so many elements are brief, and take one thread.
constexpr int64_t kMaxSerialResult = 1 << 15;

// A sum of the output is split by the shapes alone, so its bits do not depend on the threads.
constexpr int64_t kSumTileHeight = 256;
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

// A block of A is summed in one go, however long it is.
int64_t ChunkOf(const Problem& problem, const Arithmetic& arithmetic, int64_t depth) {
  const int64_t multiple = problem.formats.a.has_blocks() ? problem.formats.a.block : kPanel;
  return Min(EvenPartSize(depth, arithmetic.max_chunk, multiple), depth);
}

// How many columns of one chunk of packed B fill the arithmetic's share of the second-level cache.
int64_t BlockCols(const Arithmetic& arithmetic, int64_t chunk, int64_t l2_bytes) {
  const int64_t column_bytes =
      arithmetic.layout.RowsOfB(chunk) * arithmetic.sum_floats * SizeOf(DType::kF32);
  return Min(l2_bytes, kMaxL2Bytes) * arithmetic.l2_percent / (100 * column_bytes);
}

bool PacksA(const Problem& problem, const Arithmetic& arithmetic) {
  return problem.formats.a.element != arithmetic.accumulator || problem.k.stride[kA] != 1 ||
         problem.outer_k.rank > 0 || problem.index.Serves(kA);
}

bool LooksAhead(const Problem& problem) {
  const bool has_runs =
      problem.formats.b.is_packed() || problem.n.stride[kB] == 1 || problem.k.stride[kB] == 1;
  const int64_t elements = problem.batch.size() * problem.n.size * problem.k.size;
  return has_runs && problem.outer_k.rank == 0 && problem.m.size <= kMaxLookaheadRows &&
         elements >= kMinLookaheadElements && !problem.index.Serves(kB);
}

class Scheduler {
 public:
  Scheduler(const Problem& problem, Path path, const Kernels& kernels, const Resources& resources)
      : problem_(problem),
        arithmetic_(ChooseArithmetic(problem, path, kernels)),
        resources_(resources),
        col_multiple_(Max(arithmetic_.register_cols, kPanel)) {
    schedule_.path = path;
    schedule_.arithmetic = &arithmetic_;
  }

  Schedule Make() {
    ChooseBlocks();
    const double cycles =
        Cycles(schedule_.rows, schedule_.cols) * static_cast<double>(problem_.batch.size());
    schedule_.workers = Workers(problem_, resources_, cycles);
    if (schedule_.workers > 1) {
      SplitK();
      SplitForWorkers();
    }
    FitScratch();
    MakeTasks();
    return schedule_;
  }

  Schedule MakeTiles(int64_t block_cols, double tile_cycles) {
    ChooseBlocks(block_cols);
    Cuts cuts{schedule_.row_tiles(), schedule_.col_tiles()};
    while (Cycles(schedule_.tile_height, schedule_.tile_width) > tile_cycles &&
           Cut(schedule_, cuts)) {
    }
    FitScratch();
    schedule_.tiles = schedule_.row_tiles() * schedule_.col_tiles();
    return schedule_;
  }

 private:
  struct Cuts {
    int64_t rows;
    int64_t cols;
  };

  bool blocked() const { return schedule_.path == Path::kBlocked; }
  // B is then read fastest in whole rows, so its columns are the last thing to cut.
  bool streams_rows() const {
    return !blocked() && problem_.n.stride[kB] == 1 && !problem_.formats.b.is_packed();
  }
  bool sums_output() const { return problem_.epilogue.sum_of == SumOf::kOutput; }

  double Cycles(int64_t rows, int64_t cols) const {
    return cpu::Cycles(problem_, arithmetic_, rows, cols, problem_.depth());
  }

  void ChooseBlocks(std::optional<int64_t> block_cols = std::nullopt) {
    const auto& [a, b, out] = problem_.formats;
    const int64_t depth = Max<int64_t>(problem_.depth(), 1);
    const ZeroPointCorrection* correction = arithmetic_.zero_points;
    schedule_.sums_columns =
        correction != nullptr && (a.has_zero_point || a.element != correction->a_dtype);
    schedule_.chunk = ChunkOf(problem_, arithmetic_, depth);
    schedule_.chunk_blocks = a.has_blocks() ? CeilDiv(schedule_.chunk, a.block) : 0;
    const int64_t span_chunks =
        b.is_packed() ? CeilDiv(kPackedSpanRows, problem_.m.size) : kFewRowsSpanChunks;
    schedule_.span = blocked() ? schedule_.chunk : Min(schedule_.chunk * span_chunks, depth);
    schedule_.sums_in_output = blocked() && out.element == arithmetic_.accumulator &&
                               !problem_.is_in_place() && problem_.products() == 1 &&
                               !problem_.is_quantized() &&
                               (problem_.n.stride[kOut] == 1 || problem_.n.size == 1);
    schedule_.rows = problem_.folded.size() * problem_.m.size;
    schedule_.cols = problem_.n.size;

    schedule_.looks_ahead = blocked() && LooksAhead(problem_);
    const int64_t cols = block_cols.value_or(
        Min(BlockCols(arithmetic_, schedule_.chunk, resources_.l2_bytes), kMaxTileWidth) /
        problem_.products());
    const int64_t few_rows_cols =
        kFewRowsFloats / arithmetic_.sum_floats / problem_.m.size / problem_.products();
    schedule_.tile_width =
        EvenPartSize(schedule_.cols, blocked() ? cols : few_rows_cols, col_multiple_);
    schedule_.packs_a = PacksA(problem_, arithmetic_) || (!blocked() && b.is_packed());
    schedule_.pass_rows = problem_.m.size;
    if (keeps_products()) {
      schedule_.pass_rows =
          EvenPartSize(schedule_.pass_rows, kMaxPassRows, arithmetic_.register_rows);
    }
    schedule_.k_parts = 1;
    schedule_.slab_rows =
        arithmetic_.register_rows * (problem_.k.stride[kA] == 1 ? 1 : kSlabStrips);

    schedule_.tile_height = schedule_.rows;
    if (sums_output()) {
      const int64_t floats = SumSize(problem_) * problem_.outputs();
      const int64_t groups =
          Min(CeilDiv(schedule_.rows, kSumTileHeight), kMaxSharedFloats / floats);
      schedule_.tile_height = CeilDiv(schedule_.rows, Max<int64_t>(groups, 1));
      if (schedule_.row_tiles() > 1)
        schedule_.shared_floats = RoundUp(schedule_.row_tiles() * floats, kPanel);
    }
  }

  // Whether a whole pass of products waits in scratch for the next chunk.
  bool keeps_products() const {
    return blocked() && !schedule_.sums_in_output && schedule_.chunk < problem_.depth();
  }

  void SplitK() {
    if (!streams_rows() || sums_output() || problem_.batch.rank > 0) return;
    if (arithmetic_.accumulator != DType::kF32) return;  // Worker::Combine adds floats.
    const int64_t chunks = CeilDiv(problem_.depth(), schedule_.chunk);
    const int64_t floats = chunks * problem_.products() * schedule_.rows * schedule_.share_stride();
    if (chunks == 1 || floats > kMaxSharedFloats) return;
    schedule_.k_parts = chunks;
    schedule_.span = schedule_.chunk;
    schedule_.shared_floats = floats;
  }

  void MeasureWorker() {
    const int64_t products = problem_.products();
    schedule_.pass_rows = Min(schedule_.pass_rows, schedule_.tile_height);
    int64_t a_rows = Min(schedule_.slab_rows, schedule_.pass_rows);
    int64_t product_rows = schedule_.sums_in_output ? 0 : arithmetic_.register_rows * products;
    if (keeps_products()) product_rows = schedule_.pass_rows * products;
    if (!blocked()) {
      a_rows = schedule_.pass_rows + (schedule_.sums_columns ? 1 : 0);
      product_rows = a_rows * (products + 1);
    }
    const bool gathers_steps = problem_.index.present() && problem_.ragged == Ragged::kK;
    const int64_t gathered_width = problem_.index.Serves(kA) ? a_rows : schedule_.tile_width;
    schedule_.worker = {
        .a = schedule_.packs_a ? a_rows * schedule_.a_stride() : 0,
        .b = blocked() ? schedule_.tile_width * arithmetic_.sum_floats / kPanel *
                             schedule_.panel_stride() * products
                       : 0,
        .products = product_rows * schedule_.product_stride(),
        .sums = problem_.tensors.sum[0].present ? problem_.outputs() * schedule_.tile_width : 0,
        .column_sums =
            blocked() && schedule_.sums_columns ? products * schedule_.product_stride() : 0,
        .gathered = gathers_steps ? kGatheredSteps * GatheredStride(gathered_width) : 0};
  }

  // Halves the longer side of a tile, but not below these sizes. Returns whether it could.
  bool ShrinkTile(int64_t min_rows, int64_t min_cols) {
    const bool can_narrow = schedule_.tile_width > min_cols;
    const bool can_shorten = keeps_products() && schedule_.pass_rows > min_rows;
    if (can_shorten && (schedule_.pass_rows >= schedule_.tile_width || !can_narrow)) {
      schedule_.pass_rows = PartSize(schedule_.pass_rows, 2, arithmetic_.register_rows);
    } else if (can_narrow) {
      schedule_.tile_width = PartSize(schedule_.tile_width, 2, Min(col_multiple_, min_cols));
    }
    return can_shorten || can_narrow;
  }

  bool ShrinkPackedA() {
    const bool can_shrink =
        schedule_.span > schedule_.chunk || schedule_.slab_rows > arithmetic_.register_rows;
    schedule_.span = Min(schedule_.span, PartSize(schedule_.span, 2, schedule_.chunk));
    schedule_.slab_rows = PartSize(schedule_.slab_rows, 2, arithmetic_.register_rows);
    return can_shrink;
  }

  void FitScratch() {
    const int64_t limit = kPoolScratchFloats / Max<int64_t>(resources_.threads, 16);
    MeasureWorker();
    while (schedule_.worker.total() > limit &&
           (ShrinkTile(kMinPassRows, kMinTileWidth) || ShrinkPackedA() ||
            ShrinkTile(arithmetic_.register_rows, kPanel / arithmetic_.sum_floats))) {
      MeasureWorker();
    }
  }

  // Adds one cut to the rows or to the columns. Returns whether it could.
  bool Cut(Schedule& trial, Cuts& cuts) const {
    const bool can_shorten =
        blocked() && !sums_output() && trial.tile_height > arithmetic_.register_rows;
    const bool can_narrow = trial.tile_width > col_multiple_;
    // Shorter tiles pack B more often. Narrower ones read A more often, which costs less.
    if (can_shorten && (trial.tile_height > 2 * trial.tile_width || !can_narrow)) {
      trial.tile_height = PartSize(trial.rows, ++cuts.rows, arithmetic_.register_rows);
    } else if (can_narrow) {
      trial.tile_width = PartSize(trial.cols, ++cuts.cols, col_multiple_);
    }
    return can_shorten || can_narrow;
  }

  int64_t matrices() const { return problem_.batch.size() * schedule_.k_parts; }

  double Makespan(const Schedule& trial) const {
    const int64_t rounds =
        CeilDiv(matrices() * trial.row_tiles() * trial.col_tiles(), trial.workers);
    return static_cast<double>(rounds) * Cycles(trial.tile_height, trial.tile_width);
  }

  // Makes the tiles smaller step by step, and keeps the size with which the workers finish first.
  void SplitForWorkers() {
    const Schedule uncut = schedule_;
    Schedule trial = schedule_;
    Cuts cuts{trial.row_tiles(), trial.col_tiles()};
    while (matrices() * cuts.rows * cuts.cols < 8 * schedule_.workers && Cut(trial, cuts)) {
      if (Makespan(trial) < Makespan(schedule_)) schedule_ = trial;
    }
    if (blocked() && schedule_.workers >= kManyWorkers) TryOneTileEach(uncut);
  }

  // Those steps can miss the grids with a tile for each worker. These may split a register tile, so
  // one has to be clearly better.
  void TryOneTileEach(Schedule trial) {
    double best = kClearlyBetter * Makespan(schedule_);
    for (int64_t cuts = trial.col_tiles(); matrices() * cuts <= schedule_.workers; ++cuts) {
      trial.tile_width = PartSize(schedule_.cols, cuts, kPanel);
      if (!sums_output()) {
        const int64_t row_cuts = schedule_.workers / (matrices() * trial.col_tiles());
        trial.tile_height = PartSize(schedule_.rows, row_cuts, arithmetic_.register_rows);
      }
      if (Makespan(trial) < best) {
        best = Makespan(trial);
        schedule_ = trial;
      }
    }
  }

  void MakeTasks() {
    schedule_.tiles = matrices() * schedule_.row_tiles() * schedule_.col_tiles();
    const double cycles = Cycles(schedule_.tile_height, schedule_.tile_width);
    schedule_.tiles_per_task = static_cast<int64_t>(Max(kCyclesPerTask / cycles, 1.0));
    schedule_.workers = Min(schedule_.workers, schedule_.tiles);
    schedule_.tail_cols =
        Max(PartSize(schedule_.tile_width, kTailParts, col_multiple_), kMinTileWidth);
    const bool is_brief = !blocked() && cycles < kBriefTileCycles;
    if (schedule_.workers > 1 && schedule_.tiles_per_task == 1 && !streams_rows() && !is_brief)
      schedule_.tail_tiles = schedule_.workers;
  }

  const Problem& problem_;
  const Arithmetic& arithmetic_;
  const Resources& resources_;
  const int64_t col_multiple_;
  Schedule schedule_{};
};

}  // namespace

Tile Schedule::TileAt(int64_t index) const {
  const int64_t col = index % col_tiles() * tile_width;
  index /= col_tiles();
  const int64_t k_part = index % k_parts;
  index /= k_parts;
  const int64_t row_tile = index % row_tiles();
  return {.batch = index / row_tiles(),
          .row_tile = row_tile,
          .k_part = k_part,
          .row_begin = row_tile * tile_height,
          .row_end = Min((row_tile + 1) * tile_height, rows),
          .col_begin = col,
          .col_end = Min(col + tile_width, cols)};
}

int64_t Schedule::TilesOf(int64_t task) const {
  const int64_t head_tiles_left = tiles - tail_tiles - task * tiles_per_task;
  return head_tiles_left > 0 ? Min(tiles_per_task, head_tiles_left) : 1;
}

Tile Schedule::TileOf(int64_t task, int64_t index) const {
  const int64_t part = task - head_tasks();
  if (part < 0) return TileAt(task * tiles_per_task + index);
  // A tile's last part is its narrowest, so those come last of all.
  Tile tile = TileAt(tiles - tail_tiles + part % tail_tiles);
  tile.col_begin += part / tail_tiles * tail_cols;
  tile.col_end = Min(tile.col_end, tile.col_begin + tail_cols);
  return tile;
}

// Workers whose tasks are equally long take them in turns. A wrong guess costs no more than that
// another worker finds its block in this one's cache, and not in memory.
void Schedule::PredictNext(int64_t task, int64_t index, Tile& tile) const {
  const bool ends_task = index + 1 == TilesOf(task);
  if (ends_task && task + workers >= tasks()) return;
  const Tile next = ends_task ? TileOf(task + workers, 0) : TileOf(task, index + 1);
  tile.next_batch = next.batch;
  tile.next_col = next.col_begin;
  tile.next_cols = Max<int64_t>(next.col_end - next.col_begin, 0);
}

double Cycles(const Problem& problem, const Arithmetic& arithmetic, int64_t rows, int64_t cols,
              int64_t depth) {
  const auto m = static_cast<double>(rows);
  const auto n = static_cast<double>(
      RoundUp(cols * arithmetic.sum_floats, arithmetic.vector_floats) * problem.products());
  const double multiply = m * n / static_cast<double>(2 * arithmetic.vector_floats);
  const double read = 0.5 * n + (PacksA(problem, arithmetic) ? 0.5 : 0.25) * m;
  return (multiply + read) * static_cast<double>(depth * arithmetic.real_steps) + m * n + 200;
}

int64_t Workers(const Problem& problem, const Resources& resources, double cycles) {
  const int64_t threads =
      Min<int64_t>(resources.threads, problem.hints.sm_count.value_or(INT32_MAX));
  const double least = resources.has_helper && cycles >= kCyclesToShare ? 2 : 1;
  const double worth = Max(cycles / kCyclesPerWorker, least);
  return static_cast<int64_t>(Min(worth, static_cast<double>(Max<int64_t>(threads, 1))));
}

int64_t OutSize(const Problem& problem) {
  const int64_t groups = problem.ragged == Ragged::kK ? problem.groups.axis.size : 1;
  return problem.batch.size() * problem.folded.size() * groups * problem.m.size * problem.n.size;
}

Helpers HelpersAfter(const Problem& problem) {
  return OutSize(problem) <= kMaxSerialResult ? Helpers::kStay : Helpers::kLeave;
}

GroupTile ChooseGroupTile(const Problem& grouped, const Kernels& kernels, int64_t l2_bytes) {
  const AverageGroup average = Average(grouped);
  const Arithmetic& arithmetic = ChooseArithmetic(grouped, Path::kBlocked, kernels);
  const int64_t block_cols =
      BlockCols(arithmetic, ChunkOf(grouped, arithmetic, average.k), l2_bytes);
  const bool streams = grouped.n.stride[kB] == 1 && average.m <= kMaxWideBlockRows &&
                       average.n * grouped.products() > block_cols;
  const int64_t cols = Min(block_cols * (streams ? kWideBlocks : 1), kMaxTileWidth);
  const int64_t multiple = Max(arithmetic.register_cols * arithmetic.sum_floats, kPanel);
  return {.few_rows = streams ? kMaxStreamedRows : kMaxFewRows,
          .cols = EvenPartSize(average.n, cols / grouped.products(), multiple)};
}

Schedule MakeTiles(const Problem& group, const GroupTile& tile, const Kernels& kernels,
                   const Resources& resources, double tile_cycles) {
  const Path path = ChooseGroupPath(group, kernels, tile.few_rows);
  return Scheduler(group, path, kernels, resources).MakeTiles(tile.cols, tile_cycles);
}

Schedule MakeSchedule(const Problem& problem, Path path, const Kernels& kernels,
                      const Resources& resources) {
  return Scheduler(problem, path, kernels, resources).Make();
}

}  // namespace jax_gemm::cpu
