// Grouped products. Each group is a dense problem, and the tiles of all of them share one queue.
//
// The sizes of the groups are data, so nothing can be scheduled before the call. The driver reads
// them, lists the groups with their costs, and hands the threads tasks from that list. A thread
// restates the whole problem as its group's, and runs the ordinary worker on that. So each group
// takes the path that suits its own rows, and a large group does not leave threads idle.
#pragma once

#include <string>

#include "core/problem.h"
#include "cpu/arithmetic.h"
#include "cpu/driver/schedule.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

// The problem must not be empty.
void GroupedGemm(const Problem& problem, const Kernels& kernels, const Resources& resources,
                 const ThreadPool& pool);

std::string DescribeGrouped(const Problem& problem, const Kernels& kernels, int64_t l2_bytes);

}  // namespace jax_gemm::cpu
