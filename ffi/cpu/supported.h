// Finds the kernels that this processor can run.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace jax_gemm::cpu {

// Slowest first.
const std::vector<Kernels>& SupportedKernels();

}  // namespace jax_gemm::cpu
