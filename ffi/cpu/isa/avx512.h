// AVX-512 F and BW.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

struct Avx512 {
  static constexpr int kLanes = 16;
  // 24 sums, 4 vectors of B and a broadcast of A take 29 of the 32 registers.
  static constexpr int kTileRows = 6;
  static constexpr int kTileVectors = 4;
  using F = float __attribute__((vector_size(64)));
  using D = double __attribute__((vector_size(64)));
  using U = uint32_t __attribute__((vector_size(64)));

  static JG_INLINE F Splat(float x) { return _mm512_set1_ps(x); }
  static JG_INLINE F Fma(F x, F y, F z) { return _mm512_fmadd_ps(x, y, z); }

  static JG_INLINE D SplatDouble(double x) { return _mm512_set1_pd(x); }
  static JG_INLINE D FmaDoubles(D x, D y, D z) { return _mm512_fmadd_pd(x, y, z); }

  static JG_INLINE F DotPairs(F x, F y, F z) {
#ifdef __AVX512BW__
    F products;  // One statement, as for AVX2.
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(z), "=&v"(products) : "v"(x), "v"(y));
    return z;
#else  // The intrinsics are emulated, and there are no such registers.
    return F(U(z) + U(_mm512_madd_epi16(__m512i(x), __m512i(y))));
#endif
  }

  // As for AVX2.
  static JG_INLINE F DotSignedBytes(F x, F y, F z) {
    const __m512i moved =
        _mm512_mask_sub_epi8(__m512i(y), _mm512_movepi8_mask(__m512i(x)), __m512i{}, __m512i(y));
    return DotPairs(F(_mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(x)), moved)),
                    F(_mm512_set1_epi16(1)), z);
  }
  static JG_INLINE F DotNibbles(F x, F y, F z) {
#ifdef __AVX512BW__
    F products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(z), "=&v"(products) : "v"(x), "v"(y));
    return z;
#else
    return F(_mm512_add_epi16(__m512i(z), _mm512_maddubs_epi16(__m512i(x), __m512i(y))));
#endif
  }

  static JG_INLINE F LookUp(const float* table, U indices) {
    return _mm512_permutexvar_ps(__m512i(indices), _mm512_loadu_ps(table));
  }

  static JG_INLINE F LoadFirst(const void* from, int64_t count) {
    return _mm512_maskz_loadu_ps(First(count), from);
  }
  static JG_INLINE void StoreFirst(void* to, int64_t count, F x) {
    _mm512_mask_storeu_ps(to, First(count), x);
  }

  static JG_INLINE U Widen(const void* from) { return U(_mm512_cvtepu16_epi32(Load256(from))); }
  static JG_INLINE U WidenBytes(const void* from) {
    return U(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
  }
  static JG_INLINE void Narrow(void* to, U x) { Store256(to, LowHalves(x)); }

  static JG_INLINE F LoadF16(const void* from) { return _mm512_cvtph_ps(Load256(from)); }
  static JG_INLINE void StoreF16(void* to, F x) {
    Store256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  static JG_INLINE void SplitF16(U pairs, F& even, F& odd) {
    even = _mm512_cvtph_ps(LowHalves(pairs));
    odd = _mm512_cvtph_ps(LowHalves(pairs >> 16));
  }

  template <typename Line>
  static JG_INLINE void Transpose(const Line& line, F (&out)[4]) {
    // The loads put the lines in their 128-bit quarters, so no shuffle has to cross between those.
    const auto load = [&](int i) JG_LAMBDA {
      return __m128(_mm_loadu_si128(reinterpret_cast<const __m128i*>(line(i))));
    };
    F in[4];
    JG_UNROLL
    for (int i = 0; i < 4; ++i) {
      in[i] = _mm512_insertf32x4(_mm512_castps128_ps512(load(i)), load(i + 4), 1);
      in[i] = _mm512_insertf32x4(in[i], load(i + 8), 2);
      in[i] = _mm512_insertf32x4(in[i], load(i + 12), 3);
    }
    const F low01 = _mm512_unpacklo_ps(in[0], in[1]);
    const F high01 = _mm512_unpackhi_ps(in[0], in[1]);
    const F low23 = _mm512_unpacklo_ps(in[2], in[3]);
    const F high23 = _mm512_unpackhi_ps(in[2], in[3]);
    out[0] = _mm512_shuffle_ps(low01, low23, 0x44);
    out[1] = _mm512_shuffle_ps(low01, low23, 0xEE);
    out[2] = _mm512_shuffle_ps(high01, high23, 0x44);
    out[3] = _mm512_shuffle_ps(high01, high23, 0xEE);
  }

 private:
  static JG_INLINE uint16_t First(int64_t count) {
    return static_cast<uint16_t>((1U << count) - 1);
  }
  static JG_INLINE __m256i LowHalves(U x) { return _mm512_cvtepi32_epi16(__m512i(x)); }
  static JG_INLINE __m256i Load256(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  static JG_INLINE void Store256(void* to, __m256i x) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), x);
  }
};

}  // namespace jax_gemm::cpu
