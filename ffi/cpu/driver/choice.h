// Chooses how a problem is multiplied: by which arithmetic, and on which path.
//
// This is the only part of the driver that tells the arithmetics apart by name. The choice depends
// on the formats, shapes and strides, and never on the threads.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/arithmetic.h"

namespace jax_gemm::cpu {

enum class Path : uint8_t {
  kBlocked,  // B is packed a block at a time, and strips of A pass over it.
  kFewRows,  // B is read in place.
};

// A dense product with up to this many rows reads a plain b in place.
inline constexpr int64_t kMaxFewRows = 8;

const Arithmetic& ChooseArithmetic(const Problem& problem, Path path, const Kernels& kernels);

// Transposes a problem with few columns into one with few rows, and returns the path that it takes.
Path ChoosePath(Problem& problem, const Kernels& kernels);

// For one group of a grouped product, which is never transposed and has its own limit on the rows.
Path ChooseGroupPath(const Problem& group, const Kernels& kernels, int64_t max_few_rows);

}  // namespace jax_gemm::cpu
