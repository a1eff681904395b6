// 128-bit vectors in the compiler's own vector types, for any little-endian machine. On 64-bit Arm
// they are NEON registers, with its fused multiply-add and half-precision conversions.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

struct Portable {
  static constexpr int kLanes = 4;
  using F = float __attribute__((vector_size(16)));
  using U = uint32_t __attribute__((vector_size(16)));
  using D = double __attribute__((vector_size(16)));
  using Halves = uint16_t __attribute__((vector_size(8)));

#ifdef __aarch64__
  // 20 sums, 4 vectors of B and 5 values of A take 29 of the 32 registers.
  static constexpr int kTileRows = 5;
  static constexpr int kTileVectors = 4;

  static JG_INLINE F Fma(F x, F y, F z) { return vfmaq_f32(z, x, y); }
  static JG_INLINE F FromF16(U x) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(x))); }
  static JG_INLINE U ToF16(F x) { return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(x))); }
#else
  static constexpr int kTileRows = 6;
  static constexpr int kTileVectors = 2;

  // Contraction is off for the whole library, so this rounds twice wherever it is inlined.
  static JG_INLINE F Fma(F x, F y, F z) { return x * y + z; }

  // Neither conversion passes through a subnormal float, which the processor would flush.
  static JG_INLINE F FromF16(U x) {
    const U magnitude = x & 0x7FFFU;
    const U normal = (magnitude << 13) + (112U << 23);
    const U subnormal = U(F(normal + (1U << 23)) - Splat(0x1p-14F));
    const U finite = magnitude < 0x400U ? subnormal : normal;
    return F((magnitude >= 0x7C00U ? normal | 0x7F800000U : finite) | (x & 0x8000U) << 16);
  }
  static JG_INLINE U ToF16(F x) {
    const U magnitude = U(x) & 0x7FFFFFFFU;
    const U normal = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    const U subnormal = U(F(magnitude) + Splat(0.5F)) - U(Splat(0.5F));  // The addition rounds.
    const U in_range = magnitude < (113U << 23) ? subnormal : normal;
    const U beyond = magnitude > 0x7F800000U ? U{} + 0x7E00U : U{} + 0x7C00U;
    return (magnitude >= (143U << 23) ? beyond : in_range) | ((U(x) >> 16) & 0x8000U);
  }
#endif

  static JG_INLINE F Splat(float x) { return F{x, x, x, x}; }

  static JG_INLINE D SplatDouble(double x) { return D{x, x}; }
  static JG_INLINE D FmaDoubles(D x, D y, D z) {
#ifdef __aarch64__
    return vfmaq_f64(z, x, y);
#else
    return x * y + z;
#endif
  }

  static JG_INLINE F DotPairs(F x, F y, F z) {
#if defined(__aarch64__)
    const auto products =
        U(vpaddq_s32(vmull_s16(vget_low_s16(int16x8_t(x)), vget_low_s16(int16x8_t(y))),
                     vmull_high_s16(int16x8_t(x), int16x8_t(y))));
#elif defined(__x86_64__)
    const auto products = U(_mm_madd_epi16(__m128i(x), __m128i(y)));
#else
    using S = int32_t __attribute__((vector_size(16)));
    const auto high = [](U pairs) { return U(S(pairs) >> 16); };
    const U products = high(U(x) << 16) * high(U(y) << 16) + high(U(x)) * high(U(y));
#endif
    return F(U(z) + products);
  }

  static JG_INLINE F DotSignedBytes(F x, F y, F z) {
#ifdef __aarch64__
    // The sum of two products is at most 2 * 128 * 127, which 16 bits hold.
    const int16x8_t pairs =
        vpaddq_s16(vmull_s8(vget_low_s8(int8x16_t(x)), vget_low_s8(int8x16_t(y))),
                   vmull_high_s8(int8x16_t(x), int8x16_t(y)));
    return F(vpadalq_s16(int32x4_t(z), pairs));
#else
    using Signed = int16_t __attribute__((vector_size(16)));
    const auto odd = [](F bytes) { return F(Signed(bytes) >> 8); };
    const auto even = [&](F bytes) { return odd(F(U(bytes) << 8)); };
    return DotPairs(odd(x), odd(y), DotPairs(even(x), even(y), z));
#endif
  }

  static JG_INLINE F LoadFirst(const void* from, int64_t count) {
    float staged[kLanes] = {};
    for (int64_t i = 0; i < kLanes; ++i) {
      if (i < count) staged[i] = Read<float>(static_cast<const std::byte*>(from) + 4 * i);
    }
    return Read<F>(staged);
  }
  static JG_INLINE void StoreFirst(void* to, int64_t count, F x) {
    for (int64_t i = 0; i < kLanes; ++i) {
      const float lane = x[i];
      if (i < count) __builtin_memcpy(static_cast<std::byte*>(to) + 4 * i, &lane, 4);
    }
  }

  static JG_INLINE U Widen(const void* from) {
    return __builtin_convertvector(Read<Halves>(from), U);
  }
  static JG_INLINE U WidenBytes(const void* from) {
    using Bytes = int8_t __attribute__((vector_size(4)));
    return __builtin_convertvector(Read<Bytes>(from), U);
  }
  static JG_INLINE void Narrow(void* to, U x) {
    const Halves halves = __builtin_convertvector(x, Halves);
    __builtin_memcpy(to, &halves, sizeof halves);
  }

  static JG_INLINE F LoadF16(const void* from) { return FromF16(Widen(from)); }
  static JG_INLINE void StoreF16(void* to, F x) { Narrow(to, ToF16(x)); }
  static JG_INLINE void SplitF16(U pairs, F& even, F& odd) {
    even = FromF16(pairs & 0xFFFFU);
    odd = FromF16(pairs >> 16);
  }

  template <typename Line>
  static JG_INLINE void Transpose(const Line& line, F (&out)[4]) {
    const F in[4] = {Read<F>(line(0)), Read<F>(line(1)), Read<F>(line(2)), Read<F>(line(3))};
    const F low01 = Shuffle<0, 4, 1, 5>(in[0], in[1]);
    const F high01 = Shuffle<2, 6, 3, 7>(in[0], in[1]);
    const F low23 = Shuffle<0, 4, 1, 5>(in[2], in[3]);
    const F high23 = Shuffle<2, 6, 3, 7>(in[2], in[3]);
    out[0] = Shuffle<0, 1, 4, 5>(low01, low23);
    out[1] = Shuffle<2, 3, 6, 7>(low01, low23);
    out[2] = Shuffle<0, 1, 4, 5>(high01, high23);
    out[3] = Shuffle<2, 3, 6, 7>(high01, high23);
  }

 private:
  template <typename T>
  static JG_INLINE T Read(const void* from) {
    T x;
    __builtin_memcpy(&x, from, sizeof x);
    return x;
  }

  template <uint32_t... kFrom>
  static JG_INLINE F Shuffle(F x, F y) {
#ifdef __clang__
    return __builtin_shufflevector(x, y, kFrom...);
#else
    return __builtin_shuffle(x, y, U{kFrom...});
#endif
  }
};

}  // namespace jax_gemm::cpu
