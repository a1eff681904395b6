// The CPU back end's entry points.
#pragma once

#include <string>

#include "core/problem.h"
#include "cpu/kernels.h"
#include "cpu/system/machine.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

void Gemm(Problem problem, const Kernels& kernels, const ThreadPool& pool,
          int64_t l2_bytes = L2CacheBytes());

// Names the kernel that Gemm runs.
std::string Describe(Problem problem, const Kernels& kernels);

}  // namespace jax_gemm::cpu
