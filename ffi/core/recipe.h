// The quantisation of an operand of a training recipe, as docs/training.md defines it.
//
// The source is a stack of matrices. Each matrix is some lines, along which a product will sum.
// They are its rows, or else its columns, which are then transposed on the way. So the steps of a
// line are contiguous in the result, as all kernels for bytes like them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/dtype.h"
#include "core/portability.h"

namespace jax_gemm {

inline constexpr int kShortRecipeBlock = 32;
inline constexpr int kLongRecipeBlock = 128;

struct Quantization {
  const std::byte* source;  // [matrices, rows, cols]
  DType dtype;
  int64_t matrices;
  int64_t rows;
  int64_t cols;
  bool transposes;  // Whether the lines are the columns.

  // What shares a scale: so many steps, of so many lines. A 0 stands for all of them. With blocks
  // of steps, the scales are powers of two, and zeros fill a line's last block.
  int64_t block;  // 0, or one of the two above.
  int64_t tile;   // 1; 0 without blocks; or kLongRecipeBlock with such blocks.

  // Groups of rows, if `start` is not null. Any other row counts as 0. Unless all lines share a
  // scale, the rows are the steps. Each group then has scales of its own, and with blocks it moves
  // to the start of the next free one.
  int64_t groups;
  const int32_t* sizes;
  const int32_t* start;

  std::byte* values;  // [matrices, lines, steps]
  DType element;
  int64_t steps;
  // [scale_rows, matrices, lines], with a row for each block or group, and without the lines if all
  // of them share.
  float* scales;
  int64_t scale_rows;

  int64_t threads;  // The most that a CPU may use.

  JG_INLINE bool has_groups() const { return start != nullptr; }
  JG_INLINE int64_t lines() const { return transposes ? cols : rows; }
  JG_INLINE int64_t scale_lines() const { return tile == 0 ? 1 : lines(); }
  JG_INLINE int64_t scale_count() const { return scale_rows * matrices * scale_lines(); }

  // The scale of floats whose greatest magnitude has these bits.
  JG_INLINE float ScaleOf(uint32_t magnitude) const {
    constexpr uint32_t kLeastNormal = 0x00800000;
    constexpr uint32_t kInfinity = 0x7F800000;
    constexpr uint32_t kNan = 0x7FC00000;
    if (magnitude < kLeastNormal) return 1;
    float scale = 0;
    memcpy(&scale, &magnitude, sizeof scale);
    scale /= element == DType::kS8 ? 127.0F : (element == DType::kE4M3 ? 448.0F : 57344.0F);
    uint32_t bits = 0;
    memcpy(&bits, &scale, sizeof bits);
    bits = Max(bits, kLeastNormal);
    if (block != 0) bits = (bits + kLeastNormal - 1) & kInfinity;
    if (magnitude >= kInfinity) bits = kNan;
    memcpy(&scale, &bits, sizeof scale);
    return scale;
  }
};

}  // namespace jax_gemm
