// Checks a call, which an exported program can send without passing through the Python checks.
//
// First the attributes are checked against each other. Then the buffers are handed out to their
// tensors, in the order that the attributes imply, which also gives each label its size and
// strides. Last come the roles of the labels, and the aliases. The kernels check nothing, so every
// bound that they rely on is established here.
#pragma once

#include <array>
#include <cstdint>

#include "core/call.h"
#include "core/problem.h"

namespace jax_gemm {

// Bit i is set when label i is in the set.
using LabelSet = uint32_t;

struct ValidCall {
  Tensors tensors;
  Formats formats;  // All but their block strides.
  const int32_t* sizes;
  const int32_t* start;
  LineIndex index;
  std::array<Axis, kMaxAxes> axes;  // By label.
  std::array<LabelSet, kSlots> labels;
};

// Throws InvalidCall, with the shapes, unless the attributes and the buffers agree.
ValidCall Validate(const Call& call);

}  // namespace jax_gemm
