#include "cpu/isa/avx2.h"

#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Avx2 {};

}  // namespace

extern constexpr Kernels kAvx2Kernels = kBaseKernels<Isa>;

}  // namespace jax_gemm::cpu
