// Decodes a call that quantises an operand of a training recipe.
//
// jax_gemm/_src/backends/quantizing.py makes these calls and describes them. No exported program
// has one, so they are no part of the schema.
#pragma once

#include "core/recipe.h"
#include "xla/decode.h"

namespace jax_gemm {

// Throws InvalidCall unless the results have just the sizes that the source and the options ask
// for, whatever the groups' sizes are. It reads no buffer.
Quantization DecodeQuantization(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                                RawAttributes attributes);

}  // namespace jax_gemm
