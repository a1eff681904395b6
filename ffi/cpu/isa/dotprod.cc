#include "cpu/isa/dotprod.h"

#include "cpu/isa/make_kernels.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Dotprod {};

}  // namespace

constexpr ByteKernels kDotprodBytes = MakeByteKernels<Isa>();

}  // namespace jax_gemm::cpu
