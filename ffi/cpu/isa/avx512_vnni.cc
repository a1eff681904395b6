// The integer dot products of AVX-512 VNNI.
#include "cpu/isa/avx512.h"
#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Avx512 {
  static constexpr DType kByteOfA = DType::kU8;

  static JG_INLINE F DotPairs(F x, F y, F z) {
    return F(_mm512_dpwssd_epi32(__m512i(z), __m512i(x), __m512i(y)));
  }
  static JG_INLINE F DotBytes(F x, F y, F z) {
#ifdef __AVX512VNNI__
    // With the intrinsic, GCC keeps each sum both as integers and as floats, and so in memory.
    asm("vpdpbusd %2, %1, %0" : "+v"(z) : "v"(x), "v"(y));
    return z;
#else  // The intrinsics are emulated.
    return F(_mm512_dpbusd_epi32(__m512i(z), __m512i(x), __m512i(y)));
#endif
  }
};

}  // namespace

extern constexpr Arithmetic kAvx512VnniInt16Pairs = kInt16Pairs<Isa>;
extern constexpr Arithmetic kAvx512VnniBytes = kBytes<Isa>;
extern constexpr Arithmetic kAvx512VnniByteBlocks = kByteBlocks<Isa>;

}  // namespace jax_gemm::cpu
