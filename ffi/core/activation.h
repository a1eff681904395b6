// The activations and their derivatives, written once for CPU vectors and CUDA scalars.
//
// `Math` supplies the value type `F` and:
//   Splat(float), Fma(x, y, z), NegativeAbs(x), IfLess(x, y, then, otherwise)
//   Exp(x) for x <= 0, which must reach exactly 0
// Comparisons are ordered so that NaN passes through every activation.
#pragma once

#include "core/call.h"
#include "core/portability.h"

namespace jax_gemm {

template <typename Math>
struct Activations {
  using F = typename Math::F;

  static JG_INLINE F Value(const Epilogue& epilogue, F z) {
    switch (epilogue.activation) {
      case Activation::kNone:
        break;
      case Activation::kRelu:
        return Math::IfLess(z, C(0), C(0), z);
      case Activation::kGelu:
        return TimesLogistic(z, GeluArgument(z));
      case Activation::kGeluErf:
        return z * Normal(z).value;
      case Activation::kSilu:
        return TimesLogistic(z, z);
      case Activation::kClamp:
        return Clamp(z, epilogue.clamp_lo, epilogue.clamp_hi);
    }
    return z;
  }

  static JG_INLINE F Slope(const Epilogue& epilogue, F z) {
    // The smooth activations are z * s(z), whose slope is s + z * s'. s' is exactly 0 beyond this
    // range, so clamping changes nothing but keeps z * z from overflowing into inf * 0.
    const F bounded = Clamp(z, -kSaturated, kSaturated);
    switch (epilogue.activation) {
      case Activation::kNone:
        break;
      case Activation::kRelu:
        return Math::IfLess(C(0), z, C(1), C(0));
      case Activation::kGelu: {
        const F chain = Math::Fma(bounded * bounded, C(3 * kGeluCubic), C(kGeluLinear));
        return ProductRule(bounded * chain, Logistic(GeluArgument(bounded)));
      }
      case Activation::kGeluErf:
        return ProductRule(bounded, Normal(bounded));
      case Activation::kSilu:
        return ProductRule(bounded, Logistic(bounded));
      case Activation::kClamp: {
        const F below_hi = Math::IfLess(z, C(epilogue.clamp_hi), C(1), C(0));
        return Math::IfLess(C(epilogue.clamp_lo), z, below_hi, C(0));
      }
    }
    return C(1);
  }

 private:
  // (1 + tanh(u)) / 2 is the logistic function of 2u, which has no cancellation for negative u.
  static constexpr float kGeluLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
  static constexpr float kGeluCubic = kGeluLinear * 0.044715F;
  static constexpr float kSaturated = 128;

  struct Sigmoid {
    F value;
    F slope;
  };

  static JG_INLINE F C(float value) { return Math::Splat(value); }

  static JG_INLINE F Clamp(F z, float lo, float hi) {
    const F floored = Math::IfLess(z, C(lo), C(lo), z);
    return Math::IfLess(C(hi), floored, C(hi), floored);
  }

  static JG_INLINE F ProductRule(F z, Sigmoid s) { return Math::Fma(z, s.slope, s.value); }

  static JG_INLINE F GeluArgument(F z) {
    return z * Math::Fma(z * z, C(kGeluCubic), C(kGeluLinear));
  }

  static JG_INLINE F TimesLogistic(F z, F u) {
    const F e = Math::Exp(Math::NegativeAbs(u));
    return Math::IfLess(u, C(0), z * e, z) / (C(1) + e);
  }

  static JG_INLINE Sigmoid Logistic(F u) {
    const F e = Math::Exp(Math::NegativeAbs(u));
    const F upper = C(1) / (C(1) + e);
    const F lower = e * upper;
    return {Math::IfLess(u, C(0), lower, upper), upper * lower};
  }

  // The tail beyond x is exp(-x^2 / 2) times a polynomial in 1 / (1 + 5x / 16): a minimax fit whose
  // relative error is 2e-7 until the tail underflows.
  static JG_INLINE Sigmoid Normal(F z) {
    const F bell = Math::Exp(C(-0.5F) * z * z);
    const F t = C(1) / Math::Fma(Math::NegativeAbs(z), C(-0.3125F), C(1));
    F p = Math::Fma(C(0.0351434464F), t, C(-0.134998563F));
    p = Math::Fma(p, t, C(0.138904615F));
    p = Math::Fma(p, t, C(-0.00311572303F));
    p = Math::Fma(p, t, C(0.104616027F));
    p = Math::Fma(p, t, C(0.109924424F));
    p = Math::Fma(p, t, C(0.124860577F));
    p = Math::Fma(p, t, C(0.124665297F));
    const F tail = p * t * bell;
    return {Math::IfLess(z, C(0), tail, C(1) - tail), bell * C(0.3989422804014327F)};
  }
};

}  // namespace jax_gemm
