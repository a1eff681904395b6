// What the driver needs from an instruction set.
//
// Every kernel here sums a chunk of K in ascending order from zero, one multiply-add per step, and
// adds the chunks' sums in ascending order. That shared order is why a row's bits do not depend on
// which kernel, tile or thread computed it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"

namespace jax_gemm::cpu {

// Packed B is a sequence of [depth][kPanel] float panels. Wide kernels read several at once.
inline constexpr int64_t kPanel = 16;

// A strided matrix of any float dtype. Strides are in elements.
struct Matrix {
  const std::byte* data;
  DType dtype;
  int64_t row_stride;
  int64_t col_stride;
};

// Copies `source` to floats, putting (row, col) at
// row * row_stride + col / kPanel * panel_stride + col % kPanel. The last panel is padded with 0.
struct PackArgs {
  Matrix source;
  int64_t rows;
  int64_t cols;
  float* packed;
  int64_t row_stride;
  int64_t panel_stride;
};

// c[rows][cols] (+)= a[rows][depth] * b, for one chunk of K and at most Kernels::tile_rows rows.
struct StripArgs {
  int64_t rows;
  int64_t cols;
  int64_t depth;
  const float* a;
  int64_t a_stride;
  const float* b;
  int64_t panel_stride;
  float* c;
  int64_t c_stride;
  bool accumulate;
};

// The same product with b read in place, over any number of chunks. b is contiguous along one axis,
// and the rows of c and `partial` are padded to whole panels.
struct FewRowsArgs {
  int64_t rows;
  int64_t cols;
  int64_t depth;
  int64_t chunk;
  const float* a;
  int64_t a_stride;
  Matrix b;
  float* c;
  int64_t c_stride;
  float* partial;  // Holds a chunk's sum while it grows.
  int64_t partial_stride;
  bool accumulate;
};

// Applies the problem's epilogue to the finished products of a tile whose corner is at `at`.
struct FinishArgs {
  int64_t rows;
  int64_t cols;
  const float* products[2];
  int64_t stride;
  Offsets at;
  float* sums[2];  // For SumOf::kOutput: contiguous running sums, added to row by row.
};

struct Kernels {
  const char* name;
  int64_t tile_rows;
  int64_t tile_cols;
  int64_t lanes;  // Floats in a vector.
  void (*pack)(const PackArgs&);
  void (*multiply_strip)(const StripArgs&);
  void (*multiply_few_rows)(const FewRowsArgs&);
  void (*finish)(const Problem&, const FinishArgs&);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

}  // namespace jax_gemm::cpu
