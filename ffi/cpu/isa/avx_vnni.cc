// The integer dot products of AVX-VNNI, on processors without AVX-512.
#include "cpu/isa/avx2.h"
#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Avx2 {
  static constexpr DType kByteOfA = DType::kU8;

  static JG_INLINE F DotPairs(F x, F y, F z) {
#ifdef __AVXVNNI__
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(z) : "x"(x), "x"(y));
    return z;
#else
    return F(_mm256_dpwssd_avx_epi32(__m256i(z), __m256i(x), __m256i(y)));
#endif
  }
  static JG_INLINE F DotBytes(F x, F y, F z) {
#ifdef __AVXVNNI__
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(z) : "x"(x), "x"(y));  // As for AVX-512.
    return z;
#else  // The intrinsics are emulated.
    return F(_mm256_dpbusd_avx_epi32(__m256i(z), __m256i(x), __m256i(y)));
#endif
  }
};

}  // namespace

extern constexpr Arithmetic kAvxVnniInt16Pairs = kInt16Pairs<Isa>;
extern constexpr Arithmetic kAvxVnniBytes = kBytes<Isa>;
extern constexpr Arithmetic kAvxVnniByteBlocks = kByteBlocks<Isa>;

}  // namespace jax_gemm::cpu
