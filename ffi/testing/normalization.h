// The part of cpu_test that normalises rows.
#pragma once

#include <random>

#include "testing/block_formats.h"

namespace jax_gemm::testing {

// Tries a layer norm and a softmax on every instruction set, and prints what is wrong.
Tally TestNormalization(std::mt19937& random);

}  // namespace jax_gemm::testing
