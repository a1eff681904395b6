// Normalises the rows that one or more products are about to read.
#pragma once

#include <span>

#include "core/problem.h"
#include "cpu/arguments.h"
#include "cpu/arithmetic.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

// The softmax of each row of an array. The shapes have one rank and one last size, and otherwise
// those of the mask and the bias broadcast to that of the rows.
struct Softmaxes {
  SoftmaxArgs first;
  std::span<const int64_t> shape;
  std::span<const int64_t> mask_shape;
  std::span<const int64_t> bias_shape;
};

// These use as many threads as the rows are worth, and as the hints of `reader` allow.
void Normalize(const NormalizeArgs& args, const Problem& reader, const Kernels& kernels,
               const ThreadPool& pool);
void Normalize(const Softmaxes& args, const Problem& reader, const Kernels& kernels,
               const ThreadPool& pool);

}  // namespace jax_gemm::cpu
