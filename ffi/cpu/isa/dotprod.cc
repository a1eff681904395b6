#include "cpu/isa/dotprod.h"

#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Dotprod {};

}  // namespace

extern constexpr Arithmetic kDotprodBytes = kBytes<Isa>;
extern constexpr Arithmetic kDotprodByteBlocks = kByteBlocks<Isa>;

}  // namespace jax_gemm::cpu
