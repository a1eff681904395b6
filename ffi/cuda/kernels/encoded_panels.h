// Our kernel for every format of packed, quantised weights, which multiplies in a 16-bit type, and
// the kernel that converts the rows of a for it. They keep the rules of dense.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/encoded.h"
#include "cuda/kernels/layout.h"

namespace jax_gemm::cuda {

inline constexpr int kPanelFewRows = 16;
inline constexpr int kPanelManyRows = 64;
inline constexpr int kPanelWarps = kBlockThreads / kWarpThreads;
inline constexpr int kPanelWarpCols = 2 * kPanel;

// A round is so many steps of K. It has one unit, or two if b's blocks are not whole rounds. The
// steps of a unit share their parameters.
inline constexpr int kPanelRoundSteps = 32;
inline constexpr int kPanelLeastUnitSteps = 16;

// A segment is the steps that one warp multiplies in one stage. It has at most so many units.
inline constexpr int kPanelSegmentUnits = 4;

inline constexpr int kPanelMostStages = 4;
inline constexpr int kPanelSharedBytes = 96 << 10;

// A copy of one chunk by each lane of a warp, and by each thread of a block.
inline constexpr int kPanelWarpPassBytes = kWarpThreads * kChunkBytes;
inline constexpr int kPanelBlockPassBytes = kBlockThreads * kChunkBytes;

// With a deeper K, ParameterCopy::block_reciprocal would not be exact.
inline constexpr int64_t kMaxPanelDepth = int64_t{1} << 19;

// What the kernel reads as a. Each form but the first is a copy in the workspace, in which a
// segment of a row is followed by a chunk with one float for each of its units.
enum class RowForm : uint8_t {
  kInPlace,
  kCopied,      // The same 16-bit floats.
  kThirds,      // Three bfloat16 pieces, whose sum is a's float32. A segment has them in turn.
  kInt8Rows,    // Quantised row by row, less the zero point, as float16.
  kInt8Blocks,  // Quantised block by block, as float16. The floats are the scales.
};

// The 16-bit type in which the kernel reads an a of this dtype.
JG_INLINE constexpr DType TypeOfRows(RowForm form, DType a) {
  if (form == RowForm::kInt8Rows || form == RowForm::kInt8Blocks) return DType::kF16;
  return form == RowForm::kThirds ? DType::kBF16 : a;
}

// One tensor of b's parameters on its way through a stage.
struct ParameterCopy {
  const std::byte* data[2];
  DType dtype;
  int size;  // Of an element, in bytes. It is 0 if the tensor does not pass through the stages.
  int at;    // In bytes, from the start of a stage.
  // Step k is in block (k / 8 * block_reciprocal) >> 32.
  uint32_t block_reciprocal;
};

// How a tile is dealt to the warps, and how the operands pass through shared memory. The host works
// this out, so that the kernel has it in constants and not in registers.
//
// The warps form teams, each of which spans the tile's columns and takes one segment of each stage.
// A stage holds each warp's words of b, each team's rows of a, and then b's parameters as they are
// stored. After the last stage come the decoded parameters of the current one.
struct PanelStages {
  int team_shift;  // A team has 2^team_shift warps.
  int teams;
  int cols;

  int count;  // Of the stages.
  int stage_steps;
  int segment_steps;
  int unit_steps;
  int rounds;       // In a segment: 2 or 4.
  int round_units;  // 1 or 2.
  int passes;       // Of a round: one for each unit and each piece of a.

  int bits;         // Of an element of b, and so the words of a column in a round.
  int words;        // Of a whole column.
  int stage_words;  // Of a column in a stage.

  RowForm row_form;
  int pieces;
  int chunk_shift;  // A piece of a row's segment has 2^chunk_shift chunks.

  // These are in bytes.
  int warp_bytes;
  int a_at;
  int piece_bytes;
  int row_bytes;  // An odd number of chunks, so that the rows spread over the banks.
  int team_bytes;
  int stage_bytes;
  int ring_bytes;
  int segment_stride;  // Of a, in global memory.

  ParameterCopy scale;
  ParameterCopy zero_point;
  ParameterCopy offset;
  ParameterCopy outer_scale;
  ParameterCopy outer_offset;
  bool has_only_scales;
};

struct PanelProblem : SlicedProblem {
  PanelStages stages;
  // Only the tiles whose offsets in a lie in this range are multiplied, and a's data starts at the
  // first of them.
  int64_t window_begin;
  int64_t window_end;
};

// It takes a PanelProblem.
const Kernel& EncodedPanelKernel(int tile_rows);

// Writes some rows of a in one of the RowForms, padded with 0 to whole segments. The rows of all
// matrices are numbered in one sequence. A thread converts eight steps.
struct RowCopyParams {
  Problem problem;
  PanelStages stages;
  int64_t first_row;
  int64_t rows;
  int segments;  // Of a row.
  std::byte* to;
  float* row_scales;  // For kInt8Rows. It has room for all rows.

  static constexpr int kBlockSteps = 8 * kBlockThreads;

  JG_INLINE int blocks_per_row() const {
    return CeilDiv(segments * stages.segment_steps, kBlockSteps);
  }
  JG_INLINE int64_t items() const { return rows * blocks_per_row(); }
};

const Kernel& KernelFor(const RowCopyParams& params);

}  // namespace jax_gemm::cuda
