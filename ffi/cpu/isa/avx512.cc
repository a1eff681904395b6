#include "cpu/isa/avx512.h"

#include "cpu/isa/make_kernels.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Avx512 {};

}  // namespace

constexpr Kernels kAvx512Kernels = MakeKernels<Isa>("avx512");

}  // namespace jax_gemm::cpu
