// Everything between the product and the results, written once for every back end.
#pragma once

#include "core/activation.h"
#include "core/portability.h"
#include "core/problem.h"

namespace jax_gemm {

// The steps that ApplyEpilogue performs, and the two sums, which its callers do.
inline constexpr EpilogueSteps kFloatEpilogueSteps(EpilogueStep::kAlpha, EpilogueStep::kBias,
                                                   EpilogueStep::kAux, EpilogueStep::kActivation,
                                                   EpilogueStep::kGate, EpilogueStep::kDerivative,
                                                   EpilogueStep::kResidual, EpilogueStep::kBeta,
                                                   EpilogueStep::kSumOfOutput,
                                                   EpilogueStep::kSumOfOperand);

// A gate's value and an up's. Without gating only `first` means anything.
template <typename Math>
struct Parts {
  typename Math::F first;
  typename Math::F second;
};

// Finishes the elements at one position of the output, and returns what it stored there before
// narrowing. `at` has Load(tensor, slot) and Store(tensor, value) for that position.
// Kernels that never get alpha or beta leave out kScalars, and save the registers.
template <typename Math, bool kScalars = false, typename Position>
JG_INLINE Parts<Math> ApplyEpilogue(const Epilogue& epilogue, const Tensors& tensors,
                                    const Position& at, Parts<Math> product) {
  using F = typename Math::F;
  using Act = Activations<Math>;
  Parts<Math> y = product;
  if (epilogue.derivative) {
    const F z = at.Load(tensors.z[0], kZ);
    y.first = y.first * Act::Slope(epilogue, z);
    if (epilogue.gated) {
      y.first = y.first * at.Load(tensors.z[1], kZ);
      y.second = product.first * Act::Value(epilogue, z);
      at.Store(tensors.out[1], y.second);
    }
  } else {
    if (kScalars && tensors.alpha.present) {
      const float alpha = tensors.alpha.Get<float>(0);
      y.first = alpha == 0 ? Math::Splat(0) : y.first * Math::Splat(alpha);
    }
    if (tensors.bias[0].present) y.first = y.first + at.Load(tensors.bias[0], kBias);
    if (epilogue.aux) at.Store(tensors.aux[0], y.first);
    y.first = Act::Value(epilogue, y.first);
    if (epilogue.gated) {
      if (tensors.bias[1].present) y.second = y.second + at.Load(tensors.bias[1], kBias);
      if (epilogue.aux) at.Store(tensors.aux[1], y.second);
      y.first = y.first * y.second;
    }
    if (kScalars && tensors.beta.present) {
      const float beta = tensors.beta.Get<float>(0);
      if (beta != 0) y.first = y.first + at.Load(tensors.residual, kResidual) * Math::Splat(beta);
    } else if (tensors.residual.present) {
      y.first = y.first + at.Load(tensors.residual, kResidual);
    }
  }
  at.Store(tensors.out[0], y.first);
  return y;
}

}  // namespace jax_gemm
