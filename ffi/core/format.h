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
                // says. It finds the row's scale and zero point itself.
  kFixedPoint,  // The call has tensors of multipliers and exponents, for core/requantize.h.
};

// A value is (element - zero point) * scale. Without either, it is the element itself.
//
// The scales and zero points are the tensor's parameters. They have strides of their own along M, N
// and the batch, which are 0 where one parameter serves a whole axis. Along K they have blocks.
struct OperandFormat {
  // This is the buffer's dtype, unless the elements are packed or are still to be quantised.
  DType element = DType::kF32;
  Packing packing = Packing::kNone;
  Scaling scaling = Scaling::kNone;
  bool has_zero_point = false;     // Whether the call has a tensor of them, which is int32.
  DType scale_type = DType::kF32;  // With kFixedPoint, that of the multipliers and exponents.
  // With kFixedPoint, the elements are clamped to [lo, hi].
  int32_t lo = 0;
  int32_t hi = 0;
  // If `block` is not 0, the parameters change after so many steps of K, and the next ones lie
  // `block_stride` further on.
  int64_t block = 0;
  int64_t block_stride = 0;

  JG_INLINE constexpr bool is_packed() const { return packing == Packing::kPanels; }
  JG_INLINE constexpr bool has_scale() const { return scaling == Scaling::kGiven; }
  JG_INLINE constexpr bool is_dynamic() const { return scaling == Scaling::kDynamic; }
  JG_INLINE constexpr bool is_requantized() const { return scaling == Scaling::kFixedPoint; }
  JG_INLINE constexpr bool has_blocks() const { return block != 0; }
  // Whether the parameters lie in panels too.
  JG_INLINE constexpr bool has_packed_params() const { return is_packed() && has_blocks(); }
};

// Gate and up share a format.
struct Formats {
  OperandFormat a;
  OperandFormat b;
  OperandFormat out;
};

}  // namespace jax_gemm
