// What this processor offers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_gemm::cpu {

// The size of one core's second-level cache, or a safe guess.
int64_t L2CacheBytes();

// For memory that is about to be written in full. XLA's large results are fresh from the system,
// and faulting them in 4 KiB at a time can take longer than the product. Small ranges are left
// alone.
void PreferHugePages(std::byte* data, int64_t bytes);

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

// The one that runs the calling thread just now, or -1 if that is unknown.
int CurrentCore();

}  // namespace jax_gemm::cpu
