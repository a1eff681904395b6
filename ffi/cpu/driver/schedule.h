// Cuts a problem into independent tasks that fit the caches and the threads.
//
// The result is cut into tiles, and a task is one tile or a bunch of tiny ones. K is cut into
// chunks. The scheduler starts from the block sizes of the arithmetic, cuts the tiles further until
// a rough model of their cycles says that the threads finish together, and then shrinks them if the
// scratch would be too large. It only computes sizes, and touches no data. The length of a chunk
// depends on nothing but the problem and the arithmetic, so the threads never change a result.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/arithmetic.h"
#include "cpu/driver/choice.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

// Where an index picks the steps of K, so many are copied side by side for a packer to read.
inline constexpr int64_t kGatheredSteps = 32;

// In elements. As in Schedule, the extra line spreads the copies over the cache's sets.
inline int64_t GatheredStride(int64_t width) { return RoundUp(width, kPanel) + kPanel; }

// The floats that one worker needs.
struct WorkerScratch {
  int64_t a;
  int64_t b;
  int64_t products;
  int64_t sums;
  int64_t column_sums;
  int64_t gathered;

  int64_t total() const { return a + b + products + sums + column_sums + gathered; }
};

// A rectangle of one batch index's output. Rows count through Problem::folded, then m.
struct Tile {
  int64_t batch;
  int64_t row_tile;
  int64_t k_part;
  int64_t row_begin;
  int64_t row_end;
  int64_t col_begin;
  int64_t col_end;
  // The part of b that the same worker is likely to need after this tile. It may have no columns.
  int64_t next_batch = 0;
  int64_t next_col = 0;
  int64_t next_cols = 0;
};

struct Schedule {
  Path path;
  const Arithmetic* arithmetic;
  int64_t chunk;  // Steps of K that are summed from zero. Only this affects the product's bits.
  int64_t chunk_blocks;  // The blocks of A in a chunk, which are whole. It is 0 if A has none.
  int64_t span;          // Steps of K per pass: a chunk when blocked, several for few rows.
  bool packs_a;          // Otherwise A is read in place.
  bool sums_columns;     // Of B, for Arithmetic::zero_points.
  bool sums_in_output;   // The chunks are added up in the result itself, not in scratch.
  bool looks_ahead;      // Each block of b is prefetched while the one before it is multiplied.

  int64_t rows;
  int64_t cols;
  int64_t tile_height;
  int64_t tile_width;
  int64_t pass_rows;  // Rows that share one packing of B.
  int64_t slab_rows;  // Rows of A that are packed at once.
  int64_t k_parts;    // Above 1, each chunk is a tile of its own, and a second phase adds them up.

  int64_t workers;
  int64_t tiles;
  int64_t tiles_per_task;  // Tiny tiles are claimed in bunches.
  int64_t tail_tiles;      // The last tiles are cut again, so that the workers finish together.
  int64_t tail_cols;

  WorkerScratch worker;
  // Each row of tiles' share of a sum of the output, or each part of K's share of the product.
  int64_t shared_floats;

  int64_t row_tiles() const { return CeilDiv(rows, tile_height); }
  int64_t col_tiles() const { return CeilDiv(cols, tile_width); }
  int64_t head_tasks() const { return CeilDiv(tiles - tail_tiles, tiles_per_task); }
  int64_t tail_parts() const { return CeilDiv(tile_width, tail_cols); }
  int64_t tasks() const { return head_tasks() + tail_tiles * tail_parts(); }

  // Strides of the scratch arrays. Their extra line keeps power-of-two sizes from crowding into a
  // few cache sets.
  int64_t a_stride() const { return RoundUp(arithmetic->layout.FloatsOfA(span), kPanel) + kPanel; }
  int64_t panel_stride() const {
    const int64_t parameter_rows = chunk_blocks * arithmetic->b_rows_per_block;
    return (RoundUp(arithmetic->layout.RowsOfB(chunk) + parameter_rows, kPanel) + 1) * kPanel;
  }
  int64_t product_stride() const { return tile_width * arithmetic->sum_floats + kPanel; }
  int64_t share_stride() const { return RoundUp(cols, kPanel) + kPanel; }

  Tile TileAt(int64_t index) const;

  // Calls visit(tile) for each tile of a task.
  template <typename Visit>
  void ForEachTile(int64_t task, const Visit& visit) const {
    const int64_t count = TilesOf(task);
    for (int64_t index = 0; index < count; ++index) {
      Tile tile = TileOf(task, index);
      if (tile.col_begin >= tile.col_end) continue;
      if (looks_ahead) PredictNext(task, index, tile);
      visit(tile);
    }
  }

 private:
  int64_t TilesOf(int64_t task) const;
  Tile TileOf(int64_t task, int64_t index) const;
  void PredictNext(int64_t task, int64_t index, Tile& tile) const;
};

struct Resources {
  int64_t threads;
  int64_t l2_bytes;
  bool has_helper = false;  // Whether a second thread is awake.
};

// A rough count of the processor cycles that `rows` x `cols` of a product of this depth take.
double Cycles(const Problem& problem, const Arithmetic& arithmetic, int64_t rows, int64_t cols,
              int64_t depth);

// Tasks are at least about this long, so that claiming one costs little.
inline constexpr double kCyclesPerTask = 10'000;

// How many threads are worth waking for so much work.
int64_t Workers(const Problem& problem, const Resources& resources, double cycles);

// The elements of a result.
int64_t OutSize(const Problem& problem);

// After a small result, another call is likely to come before XLA needs the threads.
Helpers HelpersAfter(const Problem& problem);

// The problem must not be empty.
Schedule MakeSchedule(const Problem& problem, Path path, const Kernels& kernels,
                      const Resources& resources);

// The tile that suits the average group of a grouped problem.
struct GroupTile {
  int64_t few_rows;  // Groups of up to this many rows read b in place.
  int64_t cols;      // The others pack this many of its columns at a time.
};

GroupTile ChooseGroupTile(const Problem& grouped, const Kernels& kernels, int64_t l2_bytes);

// For one group, as a dense problem: independent tiles of about `tile_cycles` at most.
Schedule MakeTiles(const Problem& group, const GroupTile& tile, const Kernels& kernels,
                   const Resources& resources, double tile_cycles);

}  // namespace jax_gemm::cpu
