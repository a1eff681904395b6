// Our kernels for grouped products. They read the sizes on the device, and need no workspace.
//
// Like those in dense.h, they are right with any number of blocks and use no atomics.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/kernels/layout.h"
#include "cuda/vendor/vendor.h"

namespace jax_gemm::cuda {

inline constexpr int kGroupedBlocksPerSm = 2;

// The tensor-core kernel's tiles. A gated tile has half as many columns of the result.
inline constexpr int kFewRows = 16;  // For ragged m only.
inline constexpr int kTensorCoreRows[] = {kFewRows, 64, 128};
inline constexpr int kTensorCoreCols = 128;

// It moves its operands in aligned chunks, and the distance between them must fit in 32 bits.
inline constexpr int64_t kMaxLineBytes = int64_t{1} << 24;

// These take a Problem, and leave out the sum of an operand.
const Kernel& GroupedTensorCoreKernel(int tile_rows);
const Kernel& IndexedTensorCoreKernel();  // The tallest tile, for 16-bit operands with an index.
const Kernel& GroupedPlainKernel(const Problem& problem);
const Kernel& WideTiledKernel(const Problem& problem);  // Its problem may be dense too.

// That sum, over each of so many equal slices of a group's lines.
struct GroupedSumParams {
  Problem problem;
  Tensor sum;
  int64_t slices;
  int64_t slice_stride;
};

const Kernel& GroupedSumKernel(bool in_quads);

}  // namespace jax_gemm::cuda
