// Computes tiles: the one loop nest behind every dtype, layout and instruction set.
//
// A tile is done in passes, each of rows that lie in one matrix. On the blocked path, a pass goes
// through K a chunk at a time. It packs that chunk of B once, so that it stays in the second-level
// cache, and runs strips of A over it, each as high as the micro-kernel's register tile. After the
// last chunk, a strip gets its epilogue while it is still in the first-level cache. On the few-row
// path, packing B would cost as much as the product, so the kernels read it in place.
#pragma once

#include <cstdint>
#include <span>

#include "core/problem.h"
#include "cpu/arithmetic.h"
#include "cpu/driver/operands.h"
#include "cpu/driver/schedule.h"

namespace jax_gemm::cpu {

class Worker {
 public:
  // `scratch` is this worker's own; `shared` holds Schedule::shared_floats.
  Worker(const Problem& problem, const Schedule& schedule, const Kernels& kernels, float* scratch,
         float* shared, std::span<const RunOfK> runs = {});

  void Run(const Tile& tile) const;

  // The second phase of a schedule that splits K: adds the parts in order, and finishes them.
  void Combine(int64_t col_begin, int64_t col_end) const;

 private:
  // Rows of a tile that lie in one matrix and share one packing of B.
  struct Pass {
    Offsets at;
    int64_t first_row;
    int64_t rows;
    int64_t first_col;
    int64_t cols;
    bool sums_a;
    bool sums_b;
  };

  // A chunk of some columns of b, which are none if a worker has nothing more to expect.
  struct Block {
    Offsets at;
    int64_t cols;
    Steps steps;
  };

  void RunBlocked(const Pass& pass, const Tile& tile) const;
  void RunFewRows(const Pass& pass) const;
  void MultiplyFewRows(const Pass& pass, Steps steps, float* products, int64_t stride,
                       bool accumulate) const;
  void RunChunk(const Pass& pass, Steps steps, const Block& next) const;
  NextBlock Paced(const Pass& pass, Steps steps, const Block& next, int part) const;
  void RunStrip(const Pass& pass, Steps steps, int64_t row, int64_t rows, Lines a,
                std::span<NextBlock, 2> next_blocks) const;
  void Multiply(int64_t rows, int64_t cols, Steps steps, Lines a, Lines b, float* products,
                int64_t stride, NextBlock* next_block = nullptr) const;
  void Finish(const Pass& part, float* products, int64_t stride, const float* column_sums = nullptr,
              int64_t rows_ahead = 0) const;
  void SubtractZeroPoints(const FinishArgs& args) const;
  void StoreSums(const Tile& tile, const Offsets& corner) const;
  float* Share(int64_t k_part) const;
  float* Sums(int part) const;

  const Problem& problem_;
  const Schedule& schedule_;
  const Kernels& kernels_;
  const Arithmetic& arithmetic_;
  const Operands operands_;
  float* products_;
  float* sums_;
  float* column_sums_;
  float* shared_;
};

}  // namespace jax_gemm::cpu
