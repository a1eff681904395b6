// NEON with its dot product of signed bytes.
#pragma once

#include "cpu/isa/portable.h"

namespace jax_gemm::cpu {

struct Dotprod : Portable {
  static constexpr DType kByteOfA = DType::kS8;

  static JG_INLINE F DotBytes(F x, F y, F z) {
    // With the intrinsic, GCC keeps each sum both as integers and as floats, and so in memory.
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(z) : "w"(x), "w"(y));
    return z;
  }
};

}  // namespace jax_gemm::cpu
