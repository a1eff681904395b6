// What our kernels for encoded products can read and write. The kernels that decode in registers
// and those that copy slabs for cuBLASLt share that code, and so these declarations.
#pragma once

#include "cuda/routes/support.h"

namespace jax_gemm::cuda {

// FinishEncoded computes them. It has alpha and beta only for an integer result, which is the only
// one that validation lets an encoded product have them for.
inline constexpr Set<EpilogueStep> kEncodedSteps = {
    EpilogueStep::kAlpha, EpilogueStep::kBias,     EpilogueStep::kAux, EpilogueStep::kActivation,
    EpilogueStep::kGate,  EpilogueStep::kResidual, EpilogueStep::kBeta};

inline constexpr FormatSet kDecodedA = {
    .elements = kFloatTypes.With(kByteTypes).With(kFp8Types),
    .scalings = {Scaling::kNone, Scaling::kGiven, Scaling::kDynamic},
    .takes_zero_points = true,
};

inline constexpr Set<DType> kPackedOnlyTypes = {DType::kS4, DType::kU4, DType::kE2M1, DType::kS6};

inline constexpr FormatSet kDecodedB = {
    .elements = kFloatTypes.With(kByteTypes).With(kFp8Types).With(kPackedOnlyTypes),
    .packings = {Packing::kNone, Packing::kPanels},
    .scalings = {Scaling::kNone, Scaling::kGiven},
    .scale_types = kFloatTypes.With(kByteTypes).With({DType::kE4M3, DType::kE8M0}),
    .takes_zero_points = true,
    .zero_point_types = kByteTypes.With({DType::kS32}),
    .takes_offsets = true,
    .takes_blocks = true,
    .takes_partial_blocks = true,
    .takes_outer_blocks = true,
};

inline constexpr FormatSet kEncodedOut = {
    .elements = kFloatTypes.With(kByteTypes).With({DType::kS16, DType::kS32}),
    .scalings = {Scaling::kNone, Scaling::kFixedPoint},
    .scale_types = {DType::kS32},
    .takes_zero_points = true,
};

}  // namespace jax_gemm::cuda
