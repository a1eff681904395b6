// Finds the kernels that this processor can run.
#pragma once

#include <cstddef>
#include <vector>

#include "cpu/kernels.h"

namespace jax_gemm::cpu {

inline constexpr size_t kMaxSupportedKernels = 4;

// Slowest first.
const std::vector<Kernels>& SupportedKernels();

}  // namespace jax_gemm::cpu
