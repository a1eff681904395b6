// The CUDA routes, in the order in which they are tried: the fastest first, the most general last.
#pragma once

#include "cuda/routes/route.h"

namespace jax_gemm::cuda {

// The files beside this one define them.
extern const Route kLtWithOperandSum, kLtFused;                     // lt_fused.cc
extern const Route kLtStaged;                                       // lt_staged.cc
extern const Route kLtGrouped;                                      // lt_grouped.cc
extern const Route kLtScaledFp8Slabs, kLtFp8Slabs, kLtSlabs;        // lt_slabs.cc
extern const Route kLtWidenedSlabs;                                 // lt_slabs.cc
extern const Route kLtFp8Blocks, kLtMxFp8;                          // lt_blocks.cc
extern const Route kWgmmaDerivative, kWgmma, kFp8Wgmma;             // wgmma.cc
extern const Route kGroupedSplitK, kGroupedTensorCore;              // tensor_core.cc
extern const Route kIndexedWgmma;                                   // wgmma.cc
extern const Route kIndexedTensorCore;                              // tensor_core.cc
extern const Route kShortPanels, kTallPanels;                       // decoding_panels.cc
extern const Route kDecodingHalf;                                   // decoding_half.cc
extern const Route kDecodingTensorCore, kDecodingFewRows;           // decoding.cc
extern const Route kOperandSum, kTiled, kGroupedPlain, kWideTiled;  // plain.cc
extern const Route kScaledPlain;                                    // plain.cc

inline constexpr const Route* kRoutes[] = {
    // Unless cuBLASLt can sum an operand as it multiplies, a kernel does that for any later route.
    &kLtWithOperandSum,
    &kOperandSum,

    // This takes only the grouped products whose tiles could not fill the GPU.
    &kGroupedSplitK,

    // On sm_90, cuBLASLt's derivative with a bias gradient takes half as long again as ours. For
    // the other epilogues that it has, it is the faster.
    &kWgmmaDerivative,
    &kLtFused,
    &kWgmma,
    &kLtStaged,
    &kLtGrouped,
    &kGroupedTensorCore,

    // These read the rows of a grouped product through an index.
    &kIndexedWgmma,
    &kIndexedTensorCore,

    // Of the dense products without blocks, our kernel takes only those whose epilogue it can fuse.
    &kLtFp8Blocks,
    &kLtMxFp8,
    &kFp8Wgmma,

    // When cuBLASLt refuses fp8 with its scales, it may still take it without them, or as bfloat16.
    &kLtScaledFp8Slabs,
    &kLtFp8Slabs,

    // With many rows, the 16-bit kernel's taller tile decodes the formats that it knows less often.
    &kShortPanels,
    &kDecodingHalf,
    &kTallPanels,
    &kLtSlabs,
    &kLtWidenedSlabs,
    &kDecodingTensorCore,

    // These take any sizes and strides on any GPU, and need no workspace.
    &kTiled,
    &kGroupedPlain,
    &kWideTiled,
    &kDecodingFewRows,
    &kScaledPlain,
};

}  // namespace jax_gemm::cuda
