// The part of cpu_test that multiplies packed weights with blocks of K.
#pragma once

#include <random>

namespace jax_gemm::testing {

struct Tally {
  int passed = 0;
  int failed = 0;
};

// Tries each format on every instruction set that the processor has, and prints what is wrong.
Tally TestBlockFormats(std::mt19937& random);

}  // namespace jax_gemm::testing
