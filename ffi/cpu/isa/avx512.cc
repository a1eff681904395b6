#include "cpu/isa/avx512.h"

#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Avx512 {};

}  // namespace

extern constexpr Kernels kAvx512Kernels = kBaseKernels<Isa>;

}  // namespace jax_gemm::cpu
