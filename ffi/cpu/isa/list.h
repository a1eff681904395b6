// The one list of instruction sets, and the kernels of those that this processor can run.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/arithmetic.h"

namespace jax_gemm::cpu {

struct InstructionSet {
  const char* name;
  // What a processor needs to run it, as /proc/cpuinfo spells that.
  std::vector<std::string_view> flags;
  // Only for a processor with those flags. It is null in a build for another architecture.
  Kernels (*kernels)();
};

// Those of every architecture. Of two that a processor can run, the later one is preferred.
const std::vector<InstructionSet>& KnownInstructionSets();

// The kernels of each set that this processor can run, in the same order.
const std::vector<Kernels>& SupportedKernels();

}  // namespace jax_gemm::cpu
