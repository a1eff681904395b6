// The AVX-512 and AVX-VNNI intrinsics for a processor that has only AVX2, so that the kernels run
// in any CI. With JAX_GEMM_EMULATE_X86, the build has the compiler read this before their files.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

// Debian's SIMDe lacks these, misdeclares them or lets a signed sum overflow, so they are ours.
// NOLINTBEGIN(bugprone-reserved-identifier)
#undef _mm512_madd_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_dpwssd_epi32
#undef _mm512_dpbusd_epi32
#undef _mm512_dpbf16_ps
#undef _mm256_dpwssd_avx_epi32
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
#define _mm512_madd_epi16(x, y) jax_gemm::testing::Dot<int16_t, int16_t>(simde__m512i{}, x, y)
#define _mm512_cvtph_ps jax_gemm::testing::FromHalves
#define _mm512_cvtps_ph(x, rounding) jax_gemm::testing::ToHalves<rounding>(x)
#define _mm512_cvtepu16_epi32 jax_gemm::testing::ZeroExtend
#define _mm512_cvtepi8_epi32 jax_gemm::testing::SignExtend
#define _mm512_dpwssd_epi32 jax_gemm::testing::Dot<int16_t, int16_t>
#define _mm512_dpbusd_epi32 jax_gemm::testing::Dot<uint8_t, int8_t>
#define _mm512_dpbf16_ps jax_gemm::testing::DotBf16
#define _mm256_dpwssd_avx_epi32 jax_gemm::testing::Dot<int16_t, int16_t>
#define _mm256_dpbusd_avx_epi32 jax_gemm::testing::Dot<uint8_t, int8_t>
#define _mm512_cvtepi32_epi16 jax_gemm::testing::Truncate
#define _mm512_maskz_loadu_ps jax_gemm::testing::MaskedLoad
#define _mm512_mask_storeu_ps jax_gemm::testing::MaskedStore
// NOLINTEND(bugprone-reserved-identifier)

namespace jax_gemm::testing {
namespace {

using Words = uint32_t __attribute__((vector_size(64)));
using SignedWords = int32_t __attribute__((vector_size(64)));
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

// Each word of z gains the products of the X and Y in the same words of x and y, and wraps.
template <typename X, typename Y, typename Register>
[[gnu::noinline]] Register Dot(Register z, Register x, Register y) {
  using Unsigned = std::conditional_t<sizeof z == 64, Words, __v8su>;
  using Signed = std::conditional_t<sizeof z == 64, SignedWords, __v8si>;
  constexpr int kBits = 8 * sizeof(X);
  const auto element = [](Register words, int bit, bool is_signed) {
    const Unsigned top = Unsigned(words) << (32 - kBits - bit);
    return is_signed ? Unsigned(Signed(top) >> (32 - kBits)) : top >> (32 - kBits);
  };
  auto sum = Unsigned(z);
  for (int bit = 0; bit < 32; bit += kBits) {
    sum += element(x, bit, std::is_signed_v<X>) * element(y, bit, std::is_signed_v<Y>);
  }
  return Register(sum);
}

// The callers flush subnormals, as the instruction always does.
inline simde__m512 DotBf16(simde__m512 z, __m512bh x, __m512bh y) {
  z = simde_mm512_fmadd_ps(simde__m512(Words(x) & 0xFFFF0000U), simde__m512(Words(y) & 0xFFFF0000U),
                           z);
  return simde_mm512_fmadd_ps(simde__m512(Words(x) << 16), simde__m512(Words(y) << 16), z);
}

inline __m256i Truncate(simde__m512i x) {
  return __m256i(__builtin_convertvector(Words(x), Halves));
}

inline simde__m512 MaskedLoad(unsigned mask, const void* from) {
  simde__m512 x{};
  for (int i = 0; i < 16; ++i) {
    float lane = 0;
    if ((mask >> i & 1U) != 0)
      std::memcpy(&lane, static_cast<const char*>(from) + sizeof lane * i, sizeof lane);
    x[i] = lane;
  }
  return x;
}

inline void MaskedStore(void* to, unsigned mask, simde__m512 x) {
  for (int i = 0; i < 16; ++i) {
    const float lane = x[i];
    if ((mask >> i & 1U) != 0)
      std::memcpy(static_cast<char*>(to) + sizeof lane * i, &lane, sizeof lane);
  }
}

}  // namespace
}  // namespace jax_gemm::testing
