// Brings one worker's parts of A and B into the form that the micro-kernel reads.
//
// An operand that already has that form is read in place. Any other goes through the arithmetic's
// packers into the worker's scratch, which absorbs its strides, its dtype and its format. A packer
// takes one strided matrix, so a K that is not evenly strided is packed in several runs. So is
// an operand with an index: row by row, or from copies of a few of its steps.
#pragma once

#include <cstdint>
#include <span>

#include "core/problem.h"
#include "cpu/arithmetic.h"
#include "cpu/driver/schedule.h"

namespace jax_gemm::cpu {

// Consecutive steps of K, from these offsets into a and b on.
struct RunOfK {
  int64_t a;
  int64_t b;
  int64_t entry;  // That of the first step, if the problem has an index.
  int64_t size;
};

// Steps [begin, begin + size) of the flattened K.
struct Steps {
  int64_t begin;
  int64_t size;
};

// Rows of A or panels of B, in place or packed.
struct Lines {
  const float* data;
  int64_t stride;
  RowBlocks blocks{};  // Of the rows of an A that is quantised in blocks.

  Lines From(int64_t line) const { return {data + line * stride, stride, blocks.From(line, 0)}; }
};

class Operands {
 public:
  // If there are `runs`, K consists of them, and not of the problem's own loops.
  Operands(const Problem& problem, const Schedule& schedule, float* scratch,
           std::span<const RunOfK> runs)
      : problem_(problem),
        schedule_(schedule),
        arithmetic_(*schedule.arithmetic),
        packed_a_(scratch),
        packed_b_(scratch + schedule.worker.a),
        gathered_(scratch + schedule.worker.total() - schedule.worker.gathered),
        runs_(runs) {}

  // `at` leads to the row `first_row`.
  Lines LoadA(const Offsets& at, int64_t first_row, int64_t rows, Steps steps) const;

  // Fills one row of the packed A with ones, for Arithmetic::zero_points, and returns it.
  const float* LoadOnes(int64_t row, Steps steps) const;

  // `at` leads to the column `first_col`.
  void PackB(const Offsets& at, int64_t first_col, int64_t cols, Steps steps) const;

  // The gate's panels or up's, after PackB.
  Lines Panels(const Offsets& at, Steps steps, int part) const;

  // Where those steps of the columns from `at` on lie in memory. It has no pace yet.
  NextBlock BlockOfB(const Offsets& at, int64_t cols, Steps steps, int part) const;

  // `at` leads to `first_step` along Problem::b_steps().
  Encoded EncodedB(const Offsets& at, int64_t first_step, int part) const;

  // Null if A has none.
  const int32_t* ZeroPointsOfA(const Offsets& at) const;

 private:
  void PackIndexedRows(const Offsets& at, int64_t first_row, int64_t rows, Steps steps) const;
  Matrix GatherSteps(Slot slot, int64_t at, int64_t entry, int64_t steps, int64_t width) const;
  RowBlocks BlocksOfA(const Offsets& at, Steps steps) const;
  void ScaleBlocksOfA(const Offsets& at, int64_t rows, Steps steps) const;
  void PackTransposedB(const Offsets& at, int64_t first_col, int64_t cols, Steps steps) const;
  bool ReadsBInPlace() const;
  float* PackedB(int part) const;

  template <typename Visit>
  void ForEachRun(const Offsets& at, Steps steps, const Visit& visit) const;
  template <typename Visit>
  void ForEachMatrix(Slot slot, const Tensor& tensor, const Offsets& at, int64_t width, Steps steps,
                     const Visit& visit) const;

  const Problem& problem_;
  const Schedule& schedule_;
  const Arithmetic& arithmetic_;
  float* packed_a_;
  float* packed_b_;
  float* gathered_;
  std::span<const RunOfK> runs_;
};

}  // namespace jax_gemm::cpu
