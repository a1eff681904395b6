// The CPU back end's entry points.
//
// A product goes through these stages, each in a file of its own:
//
// 1. If the call asks for it, the rows of a are quantised (quantized_rows.h).
// 2. A grouped product becomes a queue of dense ones (grouped.h).
// 3. The formats and shapes choose an arithmetic and a path (choice.h).
// 4. The result is cut into tiles, and those into tasks (schedule.h).
// 5. Threads take tasks, pack their operands (operands.h), multiply and finish them (worker.h).
// 6. If the tiles shared a sum, a second phase adds up their shares in a fixed order.
//
// None of this is a template. It is compiled once, for any processor, and reaches the kernels only
// through the table of cpu/arithmetic.h.
#pragma once

#include <span>
#include <string>

#include "core/problem.h"
#include "cpu/arithmetic.h"
#include "cpu/system/machine.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

// Throws InvalidCall for a problem that the CPU does not take.
void Gemm(Problem problem, const Kernels& kernels, const ThreadPool& pool,
          int64_t l2_bytes = L2CacheBytes());

// Runs independent problems in one loop, and quantises the rows that they share once. Each result
// has the bits that it would have alone. The problems are restated on the way.
void Gemm(std::span<Problem> problems, const Kernels& kernels, const ThreadPool& pool,
          int64_t l2_bytes = L2CacheBytes());

// Names the kernel that Gemm runs.
std::string Describe(Problem problem, const Kernels& kernels);

}  // namespace jax_gemm::cpu
