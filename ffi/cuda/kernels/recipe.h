// Our kernels that prepare the operands of a training recipe.
//
// Each block of the quantising kernel reads a square of floats into its registers, and writes it
// back as bytes, transposed if need be. With blocks of steps, the square holds all that shares a
// scale, so the source is read once. Any other scale needs a pass that only measures. That pass
// takes maxima atomically, which gives the same bits in any order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "core/recipe.h"
#include "cuda/vendor/stream.h"

namespace jax_gemm::cuda {

inline constexpr int kSquare = kLongRecipeBlock;

struct QuantizeParams {
  Quantization quantization;
  Problem groups;  // Only its ragged m, which stands for the source's rows.
  bool only_measures;

  // Whether a square holds steps of one group, wherever that starts.
  JG_INLINE bool follows_groups() const {
    return quantization.has_groups() && quantization.block == 0 && quantization.tile != 0;
  }
  // If it follows groups, some of these squares may not exist.
  JG_INLINE int64_t squares_along() const {
    return CeilDiv(quantization.steps, kSquare) + (follows_groups() ? quantization.groups + 2 : 0);
  }
  JG_INLINE int64_t squares_across() const { return CeilDiv(quantization.lines(), kSquare); }
  JG_INLINE int64_t items() const {
    return quantization.matrices * squares_across() * squares_along();
  }
};

// Turns the magnitudes that have been measured into scales, in place.
struct FinishScalesParams {
  Quantization quantization;

  JG_INLINE int64_t items() const { return CeilDiv(quantization.scale_count(), kBlockThreads); }
};

// Copies scales that are powers of two into the form that the tensor cores of Blackwell read: one
// byte of exponent for each 32 steps, in tiles of 128 lines and 4 such bytes.
struct MxScalesParams {
  static constexpr int kSteps = 32;
  static constexpr int kTileLines = 128;
  static constexpr int kTileBytes = 4;

  const float* scales;
  int64_t line_stride;
  int64_t block_stride;
  int64_t block;
  int64_t lines;
  int64_t depth;
  uint32_t* to;

  JG_INLINE int64_t tiles_along() const { return CeilDiv(depth, kSteps * kTileBytes); }
  JG_INLINE int64_t words() const { return RoundUp(lines, kTileLines) * tiles_along(); }
  JG_INLINE int64_t items() const { return CeilDiv(words(), kBlockThreads); }
};

const Kernel& KernelFor(const QuantizeParams& params);
const Kernel& KernelFor(const FinishScalesParams& params);
const Kernel& KernelFor(const MxScalesParams& params);

// For XLA's initialize stage. Only the first call on each device does anything.
void LoadQuantizingKernels();

void Quantize(const Quantization& quantization, Stream stream);

}  // namespace jax_gemm::cuda
