#include "cpu/isa/avx2.h"

#include "cpu/isa/make_kernels.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Avx2 {};

}  // namespace

constexpr Kernels kAvx2Kernels = MakeKernels<Isa>("avx2");

}  // namespace jax_gemm::cpu
