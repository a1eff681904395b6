// Grouped products. Each group is a dense problem, and the tiles of all of them share one queue.
#pragma once

#include <string>

#include "core/problem.h"
#include "cpu/kernels.h"
#include "cpu/schedule.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

// The problem must not be empty.
void GroupedGemm(const Problem& problem, const Kernels& kernels, const Resources& resources,
                 const ThreadPool& pool);

std::string DescribeGrouped(const Problem& problem, const Kernels& kernels, int64_t l2_bytes);

}  // namespace jax_gemm::cpu
