// Quantises an operand of a training recipe, as docs/training.md defines it.
//
// The source is a stack of matrices. Each matrix is some lines, along which a product will sum.
// They are its rows, or else its columns, which are then transposed on the way. So the steps of a
// line are contiguous in the result, as the kernels for bytes like them.
//
// A scale may be shared by elements that lie far apart. So a first pass over the tiles finds the
// greatest magnitude under each scale, and a second pass rounds. A maximum does not depend on the
// order in which it is taken, so neither does the result depend on the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/dtype.h"
#include "cpu/arithmetic.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

struct Quantization {
  const std::byte* source;  // [matrices, rows, cols]
  DType dtype;
  int64_t matrices;
  int64_t rows;
  int64_t cols;
  bool transposes;  // Whether the lines are the columns.

  // What shares a scale: so many steps, of so many lines. A 0 stands for all of them. With blocks
  // of steps, the scales are powers of two, and zeros fill a line's last block.
  int64_t block;
  int64_t tile;

  // Groups of rows. Any other row counts as 0. If it transposes and not all lines share a scale,
  // each group has scales of its own, and with blocks it moves to the start of the next free one.
  std::optional<std::span<const int32_t>> sizes;
  int32_t start;

  std::byte* values;  // [matrices, lines, steps]
  DType element;
  int64_t steps;
  // [scale_rows, matrices, lines], with a row for each block or group, and without the lines if all
  // of them share.
  float* scales;
  int64_t scale_rows;

  int64_t threads;  // The most to use.

  int64_t lines() const { return transposes ? cols : rows; }
  int64_t scale_lines() const { return tile == 0 ? 1 : lines(); }
};

// Throws InvalidCall if `steps` or `scale_rows` are too few.
void Quantize(const Quantization& quantization, const Kernels& kernels, const ThreadPool& pool);

}  // namespace jax_gemm::cpu
