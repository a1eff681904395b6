// The epilogue of the accumulators in numbers.h, for every back end: alpha, a bias, beta times the
// residual, and for integers requantisation. All those tensors have the accumulator's type.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/numbers.h"
#include "core/problem.h"
#include "core/requantize.h"

namespace jax_gemm {

// The steps that LinearEpilogue performs.
inline constexpr EpilogueSteps kLinearEpilogueSteps(EpilogueStep::kAlpha, EpilogueStep::kBias,
                                                    EpilogueStep::kResidual, EpilogueStep::kBeta);

// Finishes elements along n, from one position on.
template <typename T>
class LinearEpilogue {
 public:
  JG_INLINE LinearEpilogue(const Problem& problem, const Offsets& at)
      : problem_(problem),
        params_at_(at[kBParams]),
        bias_(Row(problem.tensors.bias[0], at[kBias])),
        residual_(Row(problem.tensors.residual, at[kResidual])),
        out_(problem.tensors.out[0].At(at[kOut])),
        bias_step_(problem.n.stride[kBias]),
        residual_step_(problem.n.stride[kResidual]),
        out_step_(problem.n.stride[kOut]),
        has_alpha_(problem.tensors.alpha.present),
        has_beta_(problem.tensors.beta.present),
        alpha_(has_alpha_ ? *Row(problem.tensors.alpha, 0) : T{}),
        beta_(has_beta_ ? *Row(problem.tensors.beta, 0) : T{}) {
    if (has_beta_ && beta_ == T{}) residual_ = nullptr;
  }

  JG_INLINE void Finish(int64_t col, T y) const {
    if (has_alpha_) y = alpha_ == T{} ? T{} : alpha_ * y;
    if (bias_ != nullptr) y = y + bias_[col * bias_step_];
    if (residual_ != nullptr) {
      const T c = residual_[col * residual_step_];
      y = y + (has_beta_ ? beta_ * c : c);
    }
    if constexpr (std::is_same_v<T, Wrapping>) {
      if (problem_.formats.out.is_requantized())
        return StoreRequantized(col, static_cast<int32_t>(y));
    }
    reinterpret_cast<T*>(out_)[col * out_step_] = y;
  }

 private:
  static JG_INLINE const T* Row(const Tensor& tensor, int64_t offset) {
    return tensor.present ? reinterpret_cast<const T*>(tensor.data) + offset : nullptr;
  }

  JG_INLINE void StoreRequantized(int64_t col, int32_t x) const {
    const Tensors& tensors = problem_.tensors;
    const int64_t at = params_at_ + col * problem_.n.stride[kBParams];
    const int32_t y = Requantize(
        x, tensors.multiplier.Get<int32_t>(at), tensors.exponent.Get<int32_t>(at),
        tensors.out_zero_point.Get<int32_t>(at), problem_.formats.out.lo, problem_.formats.out.hi);
    if (tensors.out[0].dtype == DType::kS16) {
      reinterpret_cast<int16_t*>(out_)[col * out_step_] = static_cast<int16_t>(y);
    } else {
      out_[col * out_step_] = static_cast<std::byte>(y);  // After the clamp, int8 has these bits.
    }
  }

  const Problem& problem_;
  int64_t params_at_;
  const T* bias_;
  const T* residual_;
  std::byte* out_;
  int64_t bias_step_;
  int64_t residual_step_;
  int64_t out_step_;
  bool has_alpha_;
  bool has_beta_;
  T alpha_;
  T beta_;
};

}  // namespace jax_gemm
