// The integer dot products of AVX-VNNI, on processors without AVX-512.
#ifdef JAX_GEMM_EMULATE_X86
#include "testing/emulated_x86.h"
#endif

#include "cpu/isa/avx2.h"
#include "cpu/isa/make_kernels.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Avx2 {
  static constexpr DType kByteOfA = DType::kU8;

  static JG_INLINE F DotPairs(F x, F y, F z) {
    return F(_mm256_dpwssd_avx_epi32(__m256i(z), __m256i(x), __m256i(y)));
  }
  static JG_INLINE F DotBytes(F x, F y, F z) {
    return F(_mm256_dpbusd_avx_epi32(__m256i(z), __m256i(x), __m256i(y)));
  }
};

}  // namespace

constexpr Arithmetic kAvxVnniIntegers = MakeArithmetic<IntegerVector<Isa>>();
constexpr ByteKernels kAvxVnniBytes = MakeByteKernels<Isa>();

}  // namespace jax_gemm::cpu
