// Decodes a joint call: several products, after an optional normalisation of their rows.
//
// jax_gemm/_src/backends/joint_call.py makes these calls and describes their attributes. No
// exported program has one, so they are no part of the schema. Each member becomes an ordinary
// Call, which the core validates as it does any other.
#pragma once

#include <optional>
#include <vector>

#include "core/problem.h"
#include "cpu/driver/normalize.h"
#include "xla/decode.h"

namespace jax_gemm {

struct JointCall {
  std::optional<cpu::NormalizeArgs> norm;
  std::optional<cpu::Softmaxes> softmax;  // In the place of that.
  std::vector<Problem> members;           // At least one.
};

// Throws InvalidCall. It reads the indices into stacks, so the operands must be ready. Decoding
// takes as long as a small product, so a thread does it only once for each key. The result is good
// until that thread decodes another call.
JointCall DecodeJointCall(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                          RawAttributes attributes);

}  // namespace jax_gemm
