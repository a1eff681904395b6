// The steps that can stand between a product and its results.
//
// Problem::uses says which of them a call asks for. Whatever finishes a product names the steps
// that it performs, and takes no call that uses another. So a new step is refused everywhere until
// it has been written there, and can never be left out silently.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jax_gemm {

enum class EpilogueStep : uint8_t {
  kAlpha,
  kBias,
  kAux,
  kActivation,
  kGate,
  kDerivative,
  kResidual,
  kBeta,
  kSumOfOutput,
  kSumOfOperand,
  kCount,  // This is not a step, and stays last.
};

inline constexpr int kEpilogueSteps = static_cast<int>(EpilogueStep::kCount);

class EpilogueSteps {
 public:
  template <typename... Steps>
  JG_INLINE constexpr explicit EpilogueSteps(Steps... steps) : bits_((0U | ... | Bit(steps))) {}

  JG_INLINE constexpr bool Has(EpilogueStep step) const { return (bits_ & Bit(step)) != 0; }
  JG_INLINE constexpr EpilogueSteps Without(EpilogueStep step) const {
    EpilogueSteps rest = *this;
    rest.bits_ &= ~Bit(step);
    return rest;
  }
  // Every step that is not in this set.
  JG_INLINE constexpr EpilogueSteps Others() const {
    EpilogueSteps others;
    others.bits_ = ~bits_ & (Bit(EpilogueStep::kCount) - 1);
    return others;
  }

 private:
  static JG_INLINE constexpr uint32_t Bit(EpilogueStep step) {
    return uint32_t{1} << static_cast<int>(step);
  }

  uint32_t bits_;
};

}  // namespace jax_gemm
