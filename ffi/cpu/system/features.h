// Asks the processor which extensions it has.
#pragma once

#include <string_view>

namespace jax_gemm::cpu {

// Whether the processor has the extension that Linux lists under this flag in /proc/cpuinfo. The
// answer is false for the flags of other architectures, and for any that features.cc does not name.
bool ProcessorHas(std::string_view flag);

bool ProcessorIsAmd();

}  // namespace jax_gemm::cpu
