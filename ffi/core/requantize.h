// The fixed-point scaling of an integer product, for every back end.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jax_gemm {

// x * multiplier * 2^(exponent - 31), rounded once with ties upwards, then shifted and clamped.
// Parameters outside their ranges count as the nearest ones inside.
JG_INLINE constexpr int32_t Requantize(int32_t x, int32_t multiplier, int32_t exponent,
                                       int32_t zero_point, int32_t lo, int32_t hi) {
  const int shift = 31 - Min(Max(exponent, -31), 7);
  const int64_t scaled = (int64_t{x} * Max(multiplier, 0) + (int64_t{1} << (shift - 1))) >> shift;
  return static_cast<int32_t>(Min<int64_t>(Max<int64_t>(scaled + zero_point, lo), hi));
}

}  // namespace jax_gemm
