// The small products with which routes are tested on a GPU that they have no record on.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/problem.h"

namespace jax_gemm::cuda {

// Each has an exact answer, since its activation is ReLU.
enum class SampleEpilogue : uint8_t {
  kNone,
  kBias,
  kLayer,       // A bias, the activation, aux and a residual.
  kGated,       // Two products with their biases, and the activation on the gate.
  kDerivative,  // With the sum of the output.
  kOperandSum,  // A weight gradient with its bias gradient.
};

enum class SampleScales : uint8_t {
  kNone,
  kPerTensor,  // For both operands.
  kPerLine,    // For each column of b, and for each row of a quantised a.
  kBlocks,     // For each column of b and each block of K.
  kFp8Blocks,  // The same, and for each row of a and each of those blocks.
};

// The parameters of b's blocks. Only those of a packed b may differ from these defaults.
struct SampleBlocks {
  int32_t steps = 32;
  DType scale_type = DType::kF32;  // Of the offsets too.
  DType zero_point_type = DType::kS32;
  bool has_offsets = false;
  std::optional<DType> outer_type = std::nullopt;  // Of a second level, if there is one.
};

// An outer block has so many blocks.
inline constexpr int32_t kSampleOuterBlocks = 2;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): its order is for the reader.
struct Sample {
  const char* name;
  DType a;
  DType b;  // Its elements.
  DType out;
  Indexed indexed = Indexed::kNeither;
  Ragged ragged = Ragged::kNone;
  SampleEpilogue epilogue = SampleEpilogue::kNone;
  SampleScales scales = SampleScales::kNone;
  bool has_zero_points = false;  // In b.
  bool is_packed = false;
  bool b_along_k = false;
  SampleBlocks blocks = {};
  bool quantizes_a = false;
  // They fill no tile evenly.
  int64_t m = 72;
  int64_t n = 48;
  int64_t k = 96;
  // Hints, which steer a route to its other tiles.
  std::optional<int32_t> avg_m = std::nullopt;
  std::optional<int32_t> sm_count = std::nullopt;
};

std::span<const Sample> Samples();

}  // namespace jax_gemm::cuda
