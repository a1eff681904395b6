// What this processor offers.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels.h"

namespace jax_gemm::cpu {

// The kernels that can run here, slowest first.
const std::vector<const Kernels*>& SupportedKernels();

// The size of one core's second-level cache, or a safe guess.
int64_t L2CacheBytes();

// Flushes subnormal floats to zero, as XLA does, for as long as it lives. Setting the mode in every
// thread keeps a result's bits independent of the thread that computes it.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  uint64_t saved_;
};

// Tells the processor that the caller is spinning.
void Relax();

}  // namespace jax_gemm::cpu
