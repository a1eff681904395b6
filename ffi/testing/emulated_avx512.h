// The AVX-512 intrinsics for a processor that has only AVX2, so that the kernels run in any CI.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

#include <cstdint>

// Debian's SIMDe lacks these, or lets a signed sum overflow, so they are written out a lane at a
// time. NOLINTBEGIN(bugprone-reserved-identifier)
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_dpwssd_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
#define _mm512_cvtph_ps jax_gemm::testing::FromHalves
#define _mm512_cvtps_ph(x, rounding) jax_gemm::testing::ToHalves<rounding>(x)
#define _mm512_cvtepu16_epi32 jax_gemm::testing::ZeroExtend
#define _mm512_cvtepi8_epi32 jax_gemm::testing::SignExtend
#define _mm512_dpwssd_epi32 jax_gemm::testing::DotPairs
#define _mm512_cvtepi32_epi16 jax_gemm::testing::Truncate
#define _mm512_maskz_loadu_ps jax_gemm::testing::MaskedLoad
#define _mm512_mask_storeu_ps jax_gemm::testing::MaskedStore
// NOLINTEND(bugprone-reserved-identifier)

namespace jax_gemm::testing {
namespace {

using Words = uint32_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));

inline simde__m512 FromHalves(__m256i x) {
  simde__m512 wide{};
  for (int i = 0; i < 16; ++i) wide[i] = _cvtsh_ss(Halves(x)[i]);
  return wide;
}

template <int kRounding>
__m256i ToHalves(simde__m512 x) {
  Halves narrow{};
  for (int i = 0; i < 16; ++i) narrow[i] = _cvtss_sh(x[i], kRounding);
  return __m256i(narrow);
}

inline simde__m512i ZeroExtend(__m256i x) {
  return simde__m512i(__builtin_convertvector(Halves(x), Words));
}

inline simde__m512i SignExtend(__m128i x) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  return simde__m512i(__builtin_convertvector(Bytes(x), Words));
}

inline simde__m512i DotPairs(simde__m512i z, simde__m512i x, simde__m512i y) {
  return simde__m512i(Words(z) + Words(simde_mm512_madd_epi16(x, y)));
}

inline __m256i Truncate(simde__m512i x) {
  return __m256i(__builtin_convertvector(Words(x), Halves));
}

inline simde__m512 MaskedLoad(unsigned mask, const void* from) {
  simde__m512 x{};
  for (int i = 0; i < 16; ++i) {
    if ((mask >> i & 1U) != 0) x[i] = static_cast<const float*>(from)[i];
  }
  return x;
}

inline void MaskedStore(void* to, unsigned mask, simde__m512 x) {
  for (int i = 0; i < 16; ++i) {
    if ((mask >> i & 1U) != 0) static_cast<float*>(to)[i] = x[i];
  }
}

}  // namespace
}  // namespace jax_gemm::testing
