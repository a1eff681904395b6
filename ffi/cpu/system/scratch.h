// Each thread's packing buffer.
//
// It outlives the call on purpose. Scratch from XLA is allocated anew for every execution, and the
// page faults of touching it again cost up to a tenth of a large product.
#pragma once

#include <cstdint>

namespace jax_gemm::cpu {

// At least `floats` floats of unspecified content, aligned to a cache line. They are valid until
// this thread asks again, and are freed when it ends.
float* ThreadScratch(int64_t floats);

// The bytes that all threads hold now.
int64_t ScratchBytesHeld();

}  // namespace jax_gemm::cpu
