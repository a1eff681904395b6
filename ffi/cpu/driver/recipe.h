// Quantises an operand of a training recipe.
//
// A scale may be shared by elements that lie far apart. So a first pass over the tiles finds the
// greatest magnitude under each scale, and a second pass rounds. A maximum does not depend on the
// order in which it is taken, so neither does the result depend on the threads.
#pragma once

#include "core/recipe.h"
#include "cpu/arithmetic.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

void Quantize(const Quantization& quantization, const Kernels& kernels, const ThreadPool& pool);

}  // namespace jax_gemm::cpu
