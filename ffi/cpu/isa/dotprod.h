// NEON with its dot product of signed bytes.
#pragma once

#include "cpu/isa/portable.h"

namespace jax_gemm::cpu {

struct Dotprod : Portable {
  static constexpr DType kByteOfA = DType::kS8;

  static JG_INLINE F DotBytes(F x, F y, F z) {
    return F(vdotq_s32(int32x4_t(z), int8x16_t(x), int8x16_t(y)));
  }
};

}  // namespace jax_gemm::cpu
