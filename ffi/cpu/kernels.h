// What the driver needs from an instruction set.
//
// Every kernel here sums a chunk of K in ascending order from zero, one multiply-add per step, and
// adds the chunks' sums in ascending order. That shared order is why a row's bits do not depend on
// which kernel, tile or thread computed it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "core/quantize.h"

namespace jax_gemm::cpu {

// Packed B is a sequence of [depth][kPanel] float panels. Wide kernels read several at once. For
// the integer kernels, each float of A and B instead holds two steps as int16 or four as bytes, and
// each sum an int32. A double takes two floats, and the sizes and strides of all scratch count
// floats. Complex products are real ones of twice the depth and width: A alternates re and im, as
// it does in memory, and each element of B is packed as the rows (re, im) and (-im, re).

// A strip of A this deep stays in the first-level cache while the panels of B stream past it.
inline constexpr int64_t kMaxChunk = 512;
inline constexpr int64_t kMaxChunkSteps = 2 * kMaxChunk;  // Of integers.

// A strided matrix. Strides are in elements.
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

// c[rows][cols] (+)= a[rows][depth] * b, for one chunk of K and at most Arithmetic::tile_rows rows.
// `cols` and `depth` count floats.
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
  // How many rows further on the lines of a and of c are prefetched.
  int64_t a_ahead = 0;
  int64_t c_ahead = 0;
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

// A quantised or packed b, from the start of a word on and, if packed, from that of a panel.
struct Encoded {
  const std::byte* data;
  DType dtype;
  bool packed;
  int64_t step_stride;
  int64_t col_stride;  // If packed, the words in a column.
  // What applies to each element. Either may be null.
  const float* scale;
  const int32_t* zero_point;
  bool packed_params;
  int64_t params_stride;  // Along the columns, or if packed the blocks in one.
  int64_t block;
  int64_t block_stride;
  int64_t first_step;  // The parameters start at step 0, and `data` at this one.
};

// Like PackArgs, for one chunk. It writes whole words and whole vectors.
struct DecodeArgs {
  Encoded b;
  int64_t depth;
  int64_t cols;
  float* packed;
  int64_t panel_stride;
};

// Like FewRowsArgs. The rows of a are padded with 0 to whole words of b.
struct PackedRowsArgs {
  int64_t rows;
  int64_t cols;
  int64_t depth;
  int64_t chunk;
  const float* a;
  int64_t a_stride;
  Encoded b;
  float* c;
  int64_t c_stride;
  bool accumulate;
};

// Copies rows of int8 or uint8 for the integer kernels. As int16, they lose their zero points.
struct WidenArgs {
  Matrix source;
  int64_t rows;
  int64_t steps;
  const int32_t* zero_point;  // May be null.
  int64_t zero_point_stride;
  float* packed;
  int64_t row_stride;
};

// Bytes keep their zero points, so afterwards each row of c loses its own times the sums of b.
struct ZeroPointArgs {
  int64_t rows;
  int64_t cols;
  DType a_dtype;
  const int32_t* zero_point;  // May be null.
  int64_t zero_point_stride;
  const float* column_sums;
  float* c;
  int64_t c_stride;
};

// Packed rows of A or panels of B whose floats are all bfloat16. Each two steps become one word.
struct JoinArgs {
  float* data;
  int64_t lines;
  int64_t stride;
  int64_t steps;
};

// Applies the problem's epilogue to the finished products of a tile whose corner is at `at`.
struct FinishArgs {
  int64_t rows;
  int64_t cols;
  float* products[2];
  int64_t stride;
  Offsets at;
  float* sums[2];  // For SumOf::kOutput: contiguous running sums, added to row by row.
};

// For floats or for integers.
struct Arithmetic {
  int64_t tile_rows;
  void (*decode)(const DecodeArgs&);
  void (*multiply_strip)(const StripArgs&);
  void (*multiply_packed_rows)(const PackedRowsArgs&);
};

// For an int8 b without a zero point, where the processor has a dot product of bytes.
struct ByteKernels {
  DType a_dtype;  // What that takes.
  void (*copy_rows)(const WidenArgs&);
  Arithmetic arithmetic;
  void (*subtract_zero_points)(const ZeroPointArgs&);
};

// For blocked products of two bfloat16 operands, where the processor has a dot product of those.
struct PairKernels {
  void (*join_rows)(const JoinArgs&);
  void (*join_panels)(const JoinArgs&);
  void (*multiply_strip)(const StripArgs&);
};

struct Kernels {
  const char* name;
  int64_t tile_cols;
  int64_t lanes;  // Floats in a vector.
  void (*pack)(const PackArgs&);
  // For doubles and complex numbers. `rows` and `cols` count elements.
  void (*pack_wide_a)(const PackArgs&);
  void (*pack_wide_b)(const PackArgs&);
  void (*widen)(const WidenArgs&);
  RowQuantizer (*quantize_row)(const std::byte* from, DType dtype, int64_t size, int8_t* to);
  Arithmetic floats;
  Arithmetic integers;
  const ByteKernels* bytes;  // Either may be null.
  const PairKernels* pairs;
  void (*multiply_doubles)(const StripArgs&);
  void (*multiply_few_rows)(const FewRowsArgs&);
  void (*multiply_few_doubles)(const FewRowsArgs&);    // Of [K,N], whose columns count floats.
  void (*rescale)(const Problem&, const FinishArgs&);  // In place, before `finish`.
  void (*finish)(const Problem&, const FinishArgs&);
  void (*finish_linear)(const Problem&, const FinishArgs&);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

// What extensions add to those.
extern const ByteKernels kDotprodBytes;
extern const ByteKernels kI8mmBytes;
extern const Arithmetic kAvxVnniIntegers;
extern const ByteKernels kAvxVnniBytes;
extern const Arithmetic kAvx512VnniIntegers;
extern const ByteKernels kAvx512VnniBytes;
extern const PairKernels kAvx512Bf16Pairs;

}  // namespace jax_gemm::cpu
