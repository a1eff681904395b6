// Our kernels for quantised and packed operands. They keep the rules of dense.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cuda/kernels/dense.h"

namespace jax_gemm::cuda {

inline constexpr int kEncodedFewRows = 8;
inline constexpr int kEncodedManyRows = 64;
inline constexpr int kEncodedRoundSteps = 32;

// These take a Problem, dense or with a ragged m, and need no workspace.
const Kernel& EncodedFewRowsKernel();
const Kernel& EncodedTensorCoreKernel();

// What a copy of a row or a column leaves for the epilogue.
struct LineInfo {
  float scale;
  int32_t zero_point;  // Of the int8 in the copy.
  uint32_t sum;        // Of those.
};

// Copies rows of a or columns of b into lines that cuBLASLt can multiply, padded with 0.
struct CopyParams {
  Problem problem;
  Offsets corner;
  int64_t first;  // Which column the corner is in.
  int64_t lines;
  Slot slot;
  int part;
  Tensor to;  // Whole panels of lines.
  int64_t ld;
  LineInfo* info;

  JG_INLINE int64_t items() const { return CeilDiv(lines, kPanel); }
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

  JG_INLINE int64_t items() const { return CeilDiv(rows * cols, kBlockThreads); }
};

const Kernel& KernelFor(const CopyParams& params);
const Kernel& KernelFor(const EncodedEpilogueParams& params);

}  // namespace jax_gemm::cuda
