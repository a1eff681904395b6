// The arithmetic that core/activation.h asks for, on several vectors at once.
//
// An activation is one long chain of dependent instructions. Running kCount chains in step keeps
// the processor's units busy, and changes no element's bits.
#pragma once

#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

template <typename V, int kCount>
struct Math {
  struct F {
    typename V::F at[kCount];

#ifndef __clang__
    // Copied as a whole, so large a struct would be kept in memory by GCC.
    F() = default;
    JG_INLINE F(const F& y) { *this = y; }
    JG_INLINE F& operator=(const F& y) {
      JG_UNROLL
      for (int i = 0; i < kCount; ++i) at[i] = y.at[i];
      return *this;
    }
#endif

    JG_INLINE F operator+(const F& y) const {
      return Each([&](int i) JG_LAMBDA { return at[i] + y.at[i]; });
    }
    JG_INLINE F operator-(const F& y) const {
      return Each([&](int i) JG_LAMBDA { return at[i] - y.at[i]; });
    }
    JG_INLINE F operator*(const F& y) const {
      return Each([&](int i) JG_LAMBDA { return at[i] * y.at[i]; });
    }
    JG_INLINE F operator/(const F& y) const {
      return Each([&](int i) JG_LAMBDA { return at[i] / y.at[i]; });
    }
  };

  template <typename Make>
  static JG_INLINE F Each(const Make& make) {
    F x;
    JG_UNROLL
    for (int i = 0; i < kCount; ++i) x.at[i] = make(i);
    return x;
  }

  static JG_INLINE F Splat(float x) {
    return Each([&](int) JG_LAMBDA { return V::Splat(x); });
  }
  static JG_INLINE F Fma(const F& x, const F& y, const F& z) {
    return Each([&](int i) JG_LAMBDA { return V::Fma(x.at[i], y.at[i], z.at[i]); });
  }
  static JG_INLINE F NegativeAbs(const F& x) {
    return Each([&](int i) JG_LAMBDA { return V::Floats(V::Bits(x.at[i]) | 0x80000000U); });
  }
  static JG_INLINE F IfLess(const F& x, const F& y, const F& then, const F& otherwise) {
    return Each([&](int i) JG_LAMBDA { return x.at[i] < y.at[i] ? then.at[i] : otherwise.at[i]; });
  }

  // e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. The polynomial is a minimax fit.
  static JG_INLINE F Exp(const F& x) {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it, biased, in the low bits.
    const F magic = Splat(0x1.8p23F + 127);
    const F shifted = Fma(x, Splat(1.44269504F), magic);
    const F n = shifted - magic;
    const F r = Fma(n, Splat(-0.693147181F), x);
    // Estrin's scheme, because the length of the chain is what costs.
    const F r2 = r * r;
    const F low = Fma(Splat(0.499993758F), r, Splat(0.999999946F));
    const F high = Fma(Splat(0.0418753012F), r, Splat(0.166669354F));
    const F p = Fma(Fma(Splat(0.00833332823F), r2, high), r2, low);
    const F power = Each([&](int i) JG_LAMBDA { return V::Floats(V::Bits(shifted.at[i]) << 23); });
    return IfLess(x, Splat(-87), Splat(0), Fma(p, r * power, power));
  }
};

}  // namespace jax_gemm::cpu
