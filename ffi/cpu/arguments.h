// What the driver hands to each kind of kernel.
//
// A packed B is a sequence of [depth][kPanel] panels, of which wide kernels read several at once.
// All scratch is typed as floats, and all its sizes and strides count floats, whatever the lanes
// hold: two bfloat16, two int16, four bytes, an int32 sum, or half of a double.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"

namespace jax_gemm::cpu {

// A strip of A this deep stays in the first-level cache while the panels of B stream past it.
inline constexpr int64_t kMaxChunk = 512;
inline constexpr int64_t kMaxIntegerChunk = 2 * kMaxChunk;

// The kinds of parameter that b can have for a block of K: scales, zero points and offsets.
inline constexpr int64_t kPlanes = 3;

// The few-row kernel for floats decodes all parameters of a chunk at once, so it takes no smaller
// blocks than this.
inline constexpr int64_t kMinFewRowsBlock = 16;

// Throws, for a kernel that meets a dtype for which it has no code.
[[noreturn]] void RefuseDType(DType dtype);

// A strided matrix. Strides are in elements.
struct Matrix {
  const std::byte* data;
  DType dtype;
  int64_t row_stride;
  int64_t col_stride;
};

// Copies `source` into the lanes of an arithmetic. `rows` and `cols` count elements. For floats,
// (row, col) goes to row * row_stride + col / kPanel * panel_stride + col % kPanel, and the last
// panel is padded with 0.
struct PackArgs {
  Matrix source;
  int64_t rows;
  int64_t cols;
  float* packed;
  int64_t row_stride;
  int64_t panel_stride;
  // One for each row of an integer A. It may be null.
  const int32_t* zero_point = nullptr;
  int64_t zero_point_stride = 0;
  // Steps of the chunk that earlier calls have packed. They may have left a lane half full.
  int64_t steps_before = 0;
};

// What is known of one block of a row of A, when A is quantised in b's blocks. The integers wrap.
struct RowBlock {
  float scale;     // NaN if the block was not finite.
  uint32_t start;  // From which the products with b's bytes are summed, to make up for their bias.
  uint32_t sum;    // Of its bytes, for b's zero points and offsets.
};

inline constexpr int64_t kRowBlockFloats = sizeof(RowBlock) / sizeof(float);

// The blocks of some rows, from some step of K on. `first` is null if A has none.
struct RowBlocks {
  const RowBlock* first = nullptr;
  int64_t stride = 0;

  JG_INLINE RowBlocks From(int64_t row, int64_t block) const {
    return {first == nullptr ? nullptr : first + row * stride + block, stride};
  }
};

// So many bytes follow the values of a row that is quantised in blocks. They are 0 if it is finite.
inline constexpr int64_t kRowPadding = 64;

// Quantises a contiguous row of floats for a product with a b of this dtype.
struct QuantizeBlocksArgs {
  const std::byte* row;
  DType dtype;
  int64_t size;
  int64_t block;
  DType b_dtype;
  int8_t* values;
  RowBlock* blocks;
};

inline constexpr int64_t kCacheLine = 64;

// The block of b that a worker expects to need next. MultiplyStrip prefetches `pace` lines of it
// for each kPanel floats of a tile's depth, so that memory works while it multiplies.
struct NextBlock {
  const std::byte* data = nullptr;
  int64_t runs = 0;  // Those that are left. Each is contiguous.
  int64_t run_bytes = 0;
  int64_t run_stride = 0;
  int64_t pace = 0;
  int64_t run_start = 0;  // From `data` to the present run.
  int64_t fetched = 0;    // Of the bytes of that run.
};

// c[rows][cols] (+)= a[rows][depth] * b, for one chunk of K and at most Arithmetic::register_rows
// rows. `cols` and `depth` count floats.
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
  // For an arithmetic in blocks: the steps of K in the chunk, and what each operand has for them.
  int64_t steps = 0;
  RowBlocks a_blocks{};
  const OperandFormat* b_format = nullptr;
  NextBlock* next_block = nullptr;  // A kernel that prefetches it moves it on.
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

// A tensor of parameters, from the first column on. If b has no such tensor, `data` is null.
struct Parameter {
  const std::byte* data;
  DType dtype;
};

// A quantised or packed b, from the start of a word on and, if packed, from that of a panel.
struct Encoded {
  const std::byte* data;
  DType dtype;
  bool packed;
  int64_t step_stride;
  int64_t col_stride;  // If packed, the words in a column.
  // What applies to each element: (element - zero_point) * scale + offset.
  Parameter scale;
  Parameter zero_point;
  Parameter offset;
  bool packed_params;
  int64_t params_stride;  // Along the columns, or if packed the blocks in one.
  int64_t block;
  int64_t block_stride;
  // The second level, in panels, by which the scales and the offsets are multiplied.
  Parameter outer_scale;
  Parameter outer_offset;
  int64_t outer_stride;  // The outer blocks in a column.
  int64_t blocks_per_outer;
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
  RowBlocks a_blocks;
  Encoded b;
  float* c;
  int64_t c_stride;
  bool accumulate;
};

// Bytes keep their zero points, so afterwards each row of c loses its own times the sums of b.
struct ZeroPointArgs {
  int64_t rows;
  int64_t cols;
  int32_t moved;              // What packing has added to each zero point.
  const int32_t* zero_point;  // May be null.
  int64_t zero_point_stride;
  const float* column_sums;
  float* c;
  int64_t c_stride;
};

// Applies the problem's epilogue to the finished products of a tile whose corner is at `at`.
struct FinishArgs {
  int64_t rows;
  int64_t cols;
  float* products[2];
  int64_t stride;
  Offsets at;
  float* sums[2];  // For SumOf::kOutput: contiguous running sums, added to row by row.
  // Whether the products still lack the scales of whole rows and columns. They may then be
  // integers.
  bool rescales = false;
  // As in ZeroPointArgs. They are null if the products are rid of A's zero points.
  const float* column_sums[2] = {};
  int32_t moved = 0;
  int64_t rows_ahead = 0;  // How many rows further on the result and the residual are prefetched.
};

// A tile of an operand of a training recipe has at most so many rows and columns.
inline constexpr int64_t kRecipeRows = 64;
inline constexpr int64_t kRecipeCols = 512;

// Some rows of floats, each of which is contiguous. If `run` is 0, each column has a scale, and the
// values are written transposed. Otherwise each row has a scale for each run of so many columns,
// which is a multiple of kPanel.
struct RecipeTile {
  const std::byte* data;
  DType dtype;
  int64_t stride;
  int64_t rows;
  int64_t cols;
  int64_t run;
};

// Writes the tile's elements, divided by their scales and rounded, as int8 or fp8. They are 0 under
// a scale that is NaN.
struct RoundArgs {
  RecipeTile tile;
  const float* scales;  // In the order of the rows. Whole vectors of them can be read.
  DType element;
  std::byte* to;
  int64_t to_stride;
};

// Contiguous rows of floats become (row - mean) / sqrt(variance + epsilon) * scale + bias. Unless
// it `centers` them, the mean counts as 0. `to` may be `from`, if their dtypes are the same.
struct NormalizeArgs {
  int64_t rows;
  int64_t size;
  const std::byte* from;
  DType from_dtype;
  bool centers;
  float epsilon;
  Parameter scale;
  Parameter bias;
  std::byte* to;
  DType to_dtype;
};

// One row becomes softmax(where(mask, row * factor + bias, fill)). `to` may be `from`.
struct SoftmaxArgs {
  int64_t size;
  const float* from;
  float factor;
  const float* bias;      // May be null.
  const std::byte* mask;  // Each byte is 0 or 1. It may be null.
  float fill;
  bool inverts;  // Whether the fill goes where the mask is 1.
  bool zeroes;   // Whether the result is 0 there, even among NaN. The fill is then minus infinity.
  float* to;
};

}  // namespace jax_gemm::cpu
