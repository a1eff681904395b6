#include "cpu/isa/portable.h"

#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Portable {};

}  // namespace

extern constexpr Kernels kPortableKernels = kBaseKernels<Isa>;

}  // namespace jax_gemm::cpu
