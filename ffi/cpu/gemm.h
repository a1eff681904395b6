// The CPU back end's entry points.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "core/problem.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace jax_gemm::cpu {

// Scratch of any size and alignment serves, though less than ScratchBytes may be slower.
void Gemm(Problem problem, const Kernels& kernels, const ThreadPool& pool,
          std::span<std::byte> scratch);

// Names the kernel that Gemm runs.
std::string Describe(Problem problem, const Kernels& kernels);

}  // namespace jax_gemm::cpu
