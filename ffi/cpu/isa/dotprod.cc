#include "cpu/isa/dotprod.h"

#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Dotprod {};

}  // namespace

extern constexpr Arithmetic kDotprodBytes = kBytes<Isa>;

}  // namespace jax_gemm::cpu
