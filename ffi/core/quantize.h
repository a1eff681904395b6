// The dynamic quantisation of docs/quantization.md, for every back end. Every operation rounds as
// it is written.
#pragma once

#include <cstdint>
#include <limits>

#include "core/portability.h"

namespace jax_gemm {

// nvcc would fuse a plain product into the sum that follows it.
JG_INLINE float RoundedProduct(float x, float y) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(x, y);
#else
  return x * y;
#endif
}

// For |x| < 2^22.
JG_INLINE float RoundToEven(float x) { return x + 0x1.8p23F - 0x1.8p23F; }

JG_INLINE bool IsFinite(float x) { return x * 0 == 0; }

struct RowQuantizer {
  static constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

  float factor;
  float scale;  // NaN for a row that is not finite, whose values are all 0.
  int32_t zero_point;

  // lo <= 0 <= hi. For a row with NaN, one of them is not finite.
  static JG_INLINE RowQuantizer ForRange(float lo, float hi) {
    if (!IsFinite(hi - lo)) return {0, kNaN, 0};
    float s = lo == hi ? 1 : 255 / (hi - lo);
    if (!IsFinite(s)) s = 1;
    const float p = RoundedProduct(lo, s);
    const float q = RoundedProduct(hi, s);
    const float t = (-128 + p) + (127 + q) > 0 ? -128 - p : 127 - q;
    return {s, 1 / s, static_cast<int32_t>(RoundToEven(Min(Max(t, -128.0F), 127.0F)))};
  }

  JG_INLINE bool is_finite() const { return factor != 0; }

  // Only if is_finite().
  JG_INLINE int32_t Quantize(float x) const {
    const auto steps = static_cast<int32_t>(RoundToEven(RoundedProduct(x, factor)));
    return Min(Max(steps + zero_point, -128), 127);
  }
};

}  // namespace jax_gemm
