// Which kernel and tile serve a grouped product. These are pure functions, which touch no device.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/problem.h"

namespace jax_gemm::cuda {

// Whether the dtypes, the precision, the layouts and the alignment suit the tensor-core kernel.
bool SuitsTensorCores(const Problem& problem);

// The one of kTensorCoreRows that should be fastest on the average group.
int TensorCoreTileRows(const Problem& problem);

// The workspace worth asking for, with its slack for alignment.
int64_t GroupedWorkspaceBytes(const Problem& problem, int64_t limit);

std::string DescribeGrouped(const Problem& problem, int64_t workspace_bytes);

}  // namespace jax_gemm::cuda
