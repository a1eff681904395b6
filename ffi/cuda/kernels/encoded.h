// Our kernels for quantised and packed operands. They keep the rules of dense.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cuda/kernels/dense.h"

namespace jax_gemm::cuda {

// The few-row kernel's tiles are one panel wide, and those of the others kEncodedCols, which counts
// both parts of a gated b. The depths are those of a stage, and a slice of K is a multiple of them.
inline constexpr int kEncodedCols = 128;
inline constexpr int kEncodedFewRows = 8;
inline constexpr int kEncodedFewRowsDepth = 1024;
inline constexpr int kEncodedManyRows = 64;
inline constexpr int kEncodedManyRowsDepth = 128;
inline constexpr int kEncodedRoundSteps = 32;

// Whether a product's sums are int32. Those of blocks of integers are scaled, and added as floats.
JG_INLINE bool SumsIntegers(const Problem& problem) {
  return problem.is_integer() && !problem.has_integer_blocks();
}

// What the epilogue must know of a row whose sums lie in the workspace.
struct RowNote {
  int64_t group;  // Negative for a row outside every group, which is already 0 in each result.
  float scale;    // Only if the kernel has quantised the row.
};

// A product, dense or with a ragged m, whose K is cut into slices that different blocks multiply.
//
// With one slice, those blocks also run the epilogue, and there is no workspace. With more, they
// leave their sums there, and the slice sum kernel adds them in order. No encoded product has a sum
// result, so the strides of kSum lead through one plane of the workspace. A plane holds the sums of
// one slice and one part of b, in rows that are padded to four sums and end in a RowNote.
struct SlicedProblem : Problem {
  int64_t slices;
  int64_t slice_depth;  // The last slice may be shorter.
  uint32_t* partials;
  int64_t plane_size;
  bool in_quads;  // Whether the epilogue's tensors are floats that can be moved four at a time.

  static constexpr int64_t kNoteWords = sizeof(RowNote) / sizeof(uint32_t);

  JG_INLINE uint32_t* Partials(int64_t slice, int part) const {
    return partials + (slice * products() + part) * plane_size;
  }
};

struct SliceSumParams {
  SlicedProblem problem;

  JG_INLINE int64_t col_tiles() const { return CeilDiv(problem.n.size, kBlockThreads); }
  JG_INLINE int64_t items() const { return problem.batch.size() * problem.m.size * col_tiles(); }
};

// These take a SlicedProblem.
const Kernel& EncodedFewRowsKernel();
const Kernel& EncodedTensorCoreKernel();

// What a copy of a row or a column leaves for the epilogue.
struct LineInfo {
  float scale;
  int32_t zero_point;  // Of the int8 in the copy.
  uint32_t sum;        // Of those.
};

// Copies rows of a or columns of b into lines that cuBLASLt can multiply, padded with 0. A block
// copies one segment of a few lines.
struct CopyParams {
  Problem problem;
  Offsets corner;
  int64_t first;  // Which column the corner is in.
  int64_t lines;
  Slot slot;
  int part;
  Tensor to;  // Whole panels of lines.
  int64_t ld;
  LineInfo* info;   // [line][segment]. Each has the sum of its own segment.
  int block_lines;  // A power of two, up to kPanel.
  int segments;

  JG_INLINE int64_t items() const { return CeilDiv(lines, block_lines) * segments; }
};

// The epilogue of the sums that cuBLASLt left in the workspace.
struct EncodedEpilogueParams {
  Problem problem;
  Offsets corner;
  int64_t rows;
  int64_t cols;
  const uint32_t* sums[2];
  int64_t ld;
  const LineInfo* of_a;  // Each is null if that operand was read in place.
  const LineInfo* of_b[2];
  int b_segments;  // A row of a has one.

  JG_INLINE int64_t items() const { return CeilDiv(rows * cols, kBlockThreads); }
};

const Kernel& KernelFor(const SliceSumParams& params);
const Kernel& KernelFor(const CopyParams& params);
const Kernel& KernelFor(const EncodedEpilogueParams& params);

}  // namespace jax_gemm::cuda
