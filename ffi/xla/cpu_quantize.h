// Decodes a call that quantises an operand of a training recipe.
//
// jax_gemm/_src/backends/quantizing.py makes these calls and describes them. No exported program
// has one, so they are no part of the schema.
#pragma once

#include "cpu/driver/recipe.h"
#include "xla/decode.h"

namespace jax_gemm {

// Throws InvalidCall. It reads the first group's start, so the operands must be ready.
cpu::Quantization DecodeQuantization(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                                     RawAttributes attributes);

}  // namespace jax_gemm
