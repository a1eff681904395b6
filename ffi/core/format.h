// How a tensor's stored elements stand for its values. One description serves a, b and the result.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/portability.h"

namespace jax_gemm {

// Packed weights, and the CPU's own copies, are panels of this many columns.
inline constexpr int64_t kPanel = 16;

enum class Packing : uint8_t {
  kNone,    // The buffer is an array of the elements.
  kPanels,  // It holds the uint32 words that docs/quantization.md describes.
};

// Where the factor between an element and its value comes from.
enum class Scaling : uint8_t {
  kNone,
  kGiven,       // The call has a tensor of scales.
  kDynamic,     // The buffer holds floats, and the back end quantises each row as core/quantize.h
                // says. It finds the row's scale and zero point itself. With blocks, it
                // quantises each block symmetrically, and there is no zero point.
  kFixedPoint,  // The call has tensors of multipliers and exponents, for core/requantize.h.
};

// A value is (element - zero point) * (scale * outer scale) + offset * outer offset, in float32.
// Each of those five parameters may be absent.
//
// The parameters have strides of their own along M, N and the batch, which are 0 where one serves a
// whole axis. Along K they have blocks. Scales are float32 and zero points int32, and there are no
// others, unless has_packed_params(). Then each Tensor tells its own dtype.
struct OperandFormat {
  // This is the buffer's dtype, unless the elements are packed or are still to be quantised.
  DType element = DType::kF32;
  Packing packing = Packing::kNone;
  Scaling scaling = Scaling::kNone;
  bool has_zero_point = false;  // Whether the call has a tensor of them.
  bool has_offset = false;
  // Whether the product sums over the columns of a quantised or packed b, as the gradient of a
  // does. What this file says of K and N then holds for Problem::n and Problem::k.
  bool is_transposed = false;
  DType scale_type = DType::kF32;  // With kFixedPoint, that of the multipliers and exponents.
  // With kFixedPoint, the elements are clamped to [lo, hi].
  int32_t lo = 0;
  int32_t hi = 0;
  // If `block` is not 0, the parameters change after so many steps of K, and the next ones lie
  // `block_stride` further on. The last of the `blocks` may be partial, even if it is the only one.
  int64_t block = 0;
  int64_t block_stride = 0;
  int64_t blocks = 0;
  // The same for the outer scales and offsets, whichever are present. An outer block is a whole
  // number of blocks, and the next one's parameters lie kPanel further on.
  int64_t outer_block = 0;
  int64_t outer_blocks = 0;

  JG_INLINE constexpr bool is_packed() const { return packing == Packing::kPanels; }
  JG_INLINE constexpr bool has_scale() const { return scaling == Scaling::kGiven; }
  JG_INLINE constexpr bool is_dynamic() const { return scaling == Scaling::kDynamic; }
  JG_INLINE constexpr bool is_requantized() const { return scaling == Scaling::kFixedPoint; }
  JG_INLINE constexpr bool has_blocks() const { return block != 0; }
  // Whether the parameters lie in panels too.
  JG_INLINE constexpr bool has_packed_params() const { return is_packed() && has_blocks(); }
  JG_INLINE constexpr bool has_outer_blocks() const { return outer_block != 0; }

  // Packed parameters are [..., panels, blocks, kPanel], and the outer ones are
  // [..., panels, outer_blocks, kPanel]. The outer ones have no strides of their own. From the
  // offset of a column's first parameter, this gives that of its first outer one.
  JG_INLINE constexpr int64_t OuterAt(int64_t first_at) const {
    return first_at / (blocks * kPanel) * outer_blocks * kPanel + first_at % kPanel;
  }
  // How far the parameters of step k lie behind a column's first. k must be less than K.
  JG_INLINE constexpr int64_t ParamsOfStep(int64_t k) const { return k / block * block_stride; }
  JG_INLINE constexpr int64_t OuterOfStep(int64_t k) const { return k / outer_block * kPanel; }
};

// Gate and up share a format.
struct Formats {
  OperandFormat a;
  OperandFormat b;
  OperandFormat out;
};

}  // namespace jax_gemm
