// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

struct Avx2 {
  static constexpr int kLanes = 8;
  // 12 sums, 2 vectors of B and a broadcast of A take 15 of the 16 registers.
  static constexpr int kTileRows = 6;
  static constexpr int kTileVectors = 2;
  using F = float __attribute__((vector_size(32)));
  using D = double __attribute__((vector_size(32)));
  using U = uint32_t __attribute__((vector_size(32)));

  static JG_INLINE F Splat(float x) { return _mm256_set1_ps(x); }
  static JG_INLINE F Fma(F x, F y, F z) { return _mm256_fmadd_ps(x, y, z); }
  static JG_INLINE F PinnedFma(F x, F y, F z) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(z) : "x"(x), "x"(y));
    return z;
  }

  static JG_INLINE D SplatDouble(double x) { return _mm256_set1_pd(x); }
  static JG_INLINE D FmaDoubles(D x, D y, D z) { return _mm256_fmadd_pd(x, y, z); }

  static JG_INLINE F DotPairs(F x, F y, F z) {
    // As one statement, so that the compiler cannot put the additions off and run out of registers.
    F products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(z), "=&x"(products) : "x"(x), "x"(y));
    return z;
  }

  // The instruction takes one operand unsigned, so the sign of x moves to y. The sum of two
  // products is then at most 2 * 128 * 127, and does not saturate.
  static JG_INLINE F DotSignedBytes(F x, F y, F z) {
    F products;
    asm("vpsignb %2, %4, %1\n\tvpmaddubsw %1, %3, %1\n\tvpmaddwd %5, %1, %1\n\tvpaddd %1, %0, %0"
        : "+x"(z), "=&x"(products)
        : "x"(x), "x"(_mm256_abs_epi8(__m256i(x))), "x"(y), "xm"(_mm256_set1_epi16(1)));
    return z;
  }
  static JG_INLINE F DotNibbles(F x, F y, F z) {
    F products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(z), "=&x"(products) : "x"(x), "x"(y));
    return z;
  }

  static JG_INLINE F LoadFirst(const void* from, int64_t count) {
    return _mm256_maskload_ps(static_cast<const float*>(from), First(count));
  }
  static JG_INLINE void StoreFirst(void* to, int64_t count, F x) {
    _mm256_maskstore_ps(static_cast<float*>(to), First(count), x);
  }

  static JG_INLINE U Widen(const void* from) { return U(_mm256_cvtepu16_epi32(Load128(from))); }
  static JG_INLINE U WidenBytes(const void* from) {
    return U(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
  }
  static JG_INLINE void Narrow(void* to, U x) {
    Store128(to, _mm_packus_epi32(Low(__m256i(x)), High(__m256i(x))));
  }

  static JG_INLINE void NarrowBytes(void* to, U x) {
    const __m128i halves = _mm_packs_epi32(Low(__m256i(x)), High(__m256i(x)));
    _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(halves, halves));
  }

  static JG_INLINE U WidenQuads(const int8_t* from) { return U(_mm256_cvtepi8_epi16(Quads(from))); }
  static JG_INLINE U WidenQuads(const uint8_t* from) {
    return U(_mm256_cvtepu8_epi16(Quads(from)));
  }

  static JG_INLINE F LoadF16(const void* from) { return _mm256_cvtph_ps(Load128(from)); }
  static JG_INLINE void StoreF16(void* to, F x) {
    Store128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  static JG_INLINE void SplitF16(U pairs, F& even, F& odd) {
    const __m256i evens_first = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i sorted =
        _mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(pairs), evens_first), 0xD8);
    even = _mm256_cvtph_ps(Low(sorted));
    odd = _mm256_cvtph_ps(High(sorted));
  }

  template <typename Line>
  static JG_INLINE void Transpose(const Line& line, F (&out)[4]) {
    // The loads put the lines in their 128-bit halves, so no shuffle has to cross between those.
    __m256 in[4];
    JG_UNROLL
    for (int i = 0; i < 4; ++i) {
      in[i] = __m256(_mm256_set_m128i(Load128(line(i + 4)), Load128(line(i))));
    }
    const __m256 low01 = _mm256_unpacklo_ps(in[0], in[1]);
    const __m256 high01 = _mm256_unpackhi_ps(in[0], in[1]);
    const __m256 low23 = _mm256_unpacklo_ps(in[2], in[3]);
    const __m256 high23 = _mm256_unpackhi_ps(in[2], in[3]);
    out[0] = _mm256_shuffle_ps(low01, low23, 0x44);
    out[1] = _mm256_shuffle_ps(low01, low23, 0xEE);
    out[2] = _mm256_shuffle_ps(high01, high23, 0x44);
    out[3] = _mm256_shuffle_ps(high01, high23, 0xEE);
  }

 private:
  static JG_INLINE __m256i First(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
  static JG_INLINE __m128i Quads(const void* from) {
    const __m128i order = _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
    return _mm_shuffle_epi8(Load128(from), order);
  }
  static JG_INLINE __m128i Low(__m256i x) { return _mm256_castsi256_si128(x); }
  static JG_INLINE __m128i High(__m256i x) { return _mm256_extracti128_si256(x, 1); }
  static JG_INLINE __m128i Load128(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static JG_INLINE void Store128(void* to, __m128i x) {
    _mm_storeu_si128(static_cast<__m128i*>(to), x);
  }
};

}  // namespace jax_gemm::cpu
