// Normalises the rows that one or more products are about to read.
#pragma once

#include "core/problem.h"
#include "cpu/arguments.h"
#include "cpu/arithmetic.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

// It uses as many threads as the rows are worth, and as the hints of `reader` allow.
void Normalize(const NormalizeArgs& args, const Problem& reader, const Kernels& kernels,
               const ThreadPool& pool);

}  // namespace jax_gemm::cpu
