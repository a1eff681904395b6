// The dot product of AVX-512 BF16, which multiplies two steps of K at once.
#include "cpu/isa/avx512.h"
#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Avx512 {
  static JG_INLINE F DotBf16(F x, F y, F z) {
    return _mm512_dpbf16_ps(z, __m512bh(x), __m512bh(y));
  }
};

}  // namespace

extern constexpr Arithmetic kAvx512Bf16Pairs = kBf16Pairs<Isa>;

}  // namespace jax_gemm::cpu
