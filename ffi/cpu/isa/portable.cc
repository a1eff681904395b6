#include "cpu/isa/portable.h"

#include "cpu/isa/make_kernels.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Portable {};

}  // namespace

constexpr Kernels kPortableKernels = MakeKernels<Isa>("portable");

}  // namespace jax_gemm::cpu
