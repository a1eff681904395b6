// Finds groups from their sizes on the device, without workspace or a kernel of its own.
//
// The groups are dealt to the threads in consecutive slices. Each block keeps, in shared memory,
// the first row and the first tile of each slice. A lookup then walks through one slice at most.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/device/runtime.h"

namespace jax_gemm::cuda {

struct GroupRows {
  int64_t group;
  int64_t begin;
  int64_t end;
};

template <typename T>
struct TilePlace {
  T row;
  T col;
};

// Numbers tiles down each column of a band of kBand rows, then band by band. Blocks that run
// together then share their operands in the L2.
template <int kBand, typename T>
JG_DEVICE TilePlace<T> InBands(T number, T rows, T cols) {
  const T band = number / cols / kBand * kBand;
  const T band_rows = Min<T>(rows - band, kBand);
  const T in_band = number - band * cols;
  return {band + in_band % band_rows, in_band / band_rows};
}

// Lives in shared memory. All threads must call Reset and Build.
class GroupIndex {
 public:
  JG_DEVICE void Reset() {
    if (Thread() == 0) sizes_at_ = -1;
    __syncthreads();
  }

  // Indexes the sizes at offset `at`, unless they are the ones that it holds.
  JG_DEVICE void Build(const Problem& problem, int64_t at, int tile_rows) {
    if (sizes_at_ == at) return;
    __syncthreads();
    const int thread = FreshThread();
    if (thread == 0) sizes_at_ = at;
    const int64_t limit = problem.ragged_axis().size;
    int64_t rows = 0;
    for (int64_t g = First(problem, thread); g < First(problem, thread + 1); ++g) {
      rows = problem.GroupEnd(at, g, rows);
    }
    Scan(thread, rows_, problem.GroupsBegin(at), rows, limit);
    int64_t tiles = 0;
    ForEachInSlice(problem, thread, [&](const GroupRows& group) {
      tiles += CeilDiv(group.end - group.begin, tile_rows);
      return true;
    });
    Scan(thread, tiles_, 0, tiles, limit);
  }

  // The rows of all groups together.
  JG_DEVICE int64_t begin() const { return rows_[0]; }
  JG_DEVICE int64_t end() const { return rows_[kBlockThreads]; }

  JG_DEVICE GroupRows Group(const Problem& problem, int64_t group) const {
    GroupRows found{};
    ForEachInSlice(problem, static_cast<int>(group / SliceSize(problem)),
                   [&](const GroupRows& rows) {
                     found = rows;
                     return rows.group < group;
                   });
    return found;
  }

  // With ragged m: the groups' tiles, then those of the rows before the groups, then after them.
  JG_DEVICE int64_t RowTiles(const Problem& problem, int tile_rows) const {
    return tiles() + CeilDiv(begin(), tile_rows) + CeilDiv(problem.m.size - end(), tile_rows);
  }

  // From the first row of such a tile to the end of its group, which is -1 outside the groups.
  JG_DEVICE GroupRows RowsOfTile(const Problem& problem, int64_t tile, int tile_rows) const {
    if (tile >= tiles()) {
      const int64_t row = (tile - tiles()) * tile_rows;
      if (row < begin()) return {-1, row, begin()};
      return {-1, end() + row - RoundUp(begin(), tile_rows), problem.m.size};
    }
    int slice = 0;
    for (int step = kBlockThreads / 2; step > 0; step /= 2) {
      if (tiles_[slice + step] <= tile) slice += step;
    }
    int64_t skip = (tile - tiles_[slice]) * tile_rows;
    GroupRows found{};
    ForEachInSlice(problem, slice, [&](const GroupRows& rows) {
      found = {rows.group, rows.begin + skip, rows.end};
      skip -= RoundUp(rows.end - rows.begin, tile_rows);
      return skip >= 0;
    });
    return found;
  }

 private:
  static constexpr int kSide = 16;
  static_assert(kSide * kSide == kBlockThreads);
  using Table = int32_t[kBlockThreads + 1];

  JG_DEVICE int64_t tiles() const { return tiles_[kBlockThreads]; }

  // Calls visit(rows) for each group of a slice, for as long as it returns true.
  template <typename Visit>
  JG_DEVICE void ForEachInSlice(const Problem& problem, int slice, const Visit& visit) const {
    GroupRows rows{First(problem, slice), 0, rows_[slice]};
    for (; rows.group < First(problem, slice + 1); ++rows.group) {
      rows.begin = rows.end;
      rows.end = problem.GroupEnd(sizes_at_, rows.group, rows.begin);
      if (!visit(rows)) break;
    }
  }

  static JG_DEVICE int64_t SliceSize(const Problem& problem) {
    return CeilDiv(problem.groups.axis.size, kBlockThreads);
  }

  static JG_DEVICE int64_t First(const Problem& problem, int slice) {
    return Min(slice * SliceSize(problem), problem.groups.axis.size);
  }

  // table[t] becomes `first` plus the values of the threads before t, but at most `limit`.
  JG_DEVICE void Scan(int thread, Table& table, int64_t first, int64_t value, int64_t limit) {
    const auto clamped = [limit](int64_t x) { return static_cast<int32_t>(Min(x, limit)); };
    table[thread] = clamped(value);
    __syncthreads();
    int64_t before = 0;
    for (int t = RoundDown(thread, kSide); t < thread; ++t) before += table[t];
    if (thread % kSide == kSide - 1) totals_[thread / kSide] = clamped(before + value);
    __syncthreads();
    for (int i = 0; i < thread / kSide; ++i) before += totals_[i];
    table[thread] = clamped(first + before);
    if (thread == kBlockThreads - 1) table[kBlockThreads] = clamped(first + before + value);
    __syncthreads();
  }

  int64_t sizes_at_;
  Table rows_;
  Table tiles_;
  int32_t totals_[kSide];
};

}  // namespace jax_gemm::cuda
