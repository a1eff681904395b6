// One call as it crosses the FFI, before anything about it is trusted.
//
// Exported programs store these attributes, so the meaning and the number of every enumerator are
// permanent. docs/ffi.md describes the schema.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "core/portability.h"

namespace jax_gemm {

inline constexpr int32_t kSchemaVersion = 1;

// Axis labels lie in [0, kMaxAxes).
inline constexpr int kMaxAxes = 16;

// Packed weights, and the CPU's own copies, are panels of this many columns.
inline constexpr int64_t kPanel = 16;

// NOLINTNEXTLINE(performance-enum-size): it crosses the FFI as int32.
enum class DType : int32_t {
  kF32 = 0,
  kBF16 = 1,
  kF16 = 2,
  kS8 = 3,
  kU8 = 4,
  kS4 = 5,  // Only inside packed words.
  kE4M3 = 6,
  kE5M2 = 7,
  kS16 = 8,
  kS32 = 9,
  kU32 = 10,
  kF64 = 11,
  kC64 = 12,
  kC128 = 13,
  kOther = 14,
};

inline constexpr std::string_view kDTypeNames[] = {
    "float32",     "bfloat16", "float16", "int8",   "uint8",   "int4",      "float8_e4m3fn",
    "float8_e5m2", "int16",    "int32",   "uint32", "float64", "complex64", "complex128"};

JG_INLINE constexpr int64_t SizeOf(DType dtype) {
  constexpr uint64_t kLogs = 0x43322100000112;  // One digit each, from the right.
  return int64_t{1} << (kLogs >> 4 * static_cast<int>(dtype) & 0xF);
}

JG_INLINE constexpr int StepsPerWord(DType dtype) {
  return dtype == DType::kS4 ? 8 : 4 / static_cast<int>(SizeOf(dtype));
}

JG_INLINE constexpr bool IsFloat(DType dtype) { return dtype <= DType::kF16; }
JG_INLINE constexpr bool IsWide(DType dtype) { return dtype >= DType::kF64; }
JG_INLINE constexpr bool IsComplex(DType dtype) { return dtype >= DType::kC64; }
JG_INLINE constexpr bool IsFp8(DType dtype) {
  return dtype == DType::kE4M3 || dtype == DType::kE5M2;
}
JG_INLINE constexpr bool IsByte(DType dtype) { return dtype == DType::kS8 || dtype == DType::kU8; }

// NOLINTBEGIN(performance-enum-size): these cross the FFI as int32.
enum class Activation : int32_t {
  kNone = 0,
  kRelu = 1,
  kGelu = 2,
  kGeluErf = 3,
  kSilu = 4,
  kClamp = 5,
};

// What the call's bias gradient sums.
enum class SumOf : int32_t {
  kNothing = 0,
  kOutput = 1,  // The result before it is narrowed, over the axes that the sum lacks.
  kB = 2,       // The second operand, over K.
  kA = 3,       // Never crosses the FFI: it is what kB becomes when the operands trade places.
};
// NOLINTEND(performance-enum-size)

struct Epilogue {
  Activation activation;
  float clamp_lo;
  float clamp_hi;
  bool gated;       // The pre-activation has two parts, gate and up.
  bool aux;         // Also write the pre-activation.
  bool derivative;  // Multiply the product by the activation's derivative at the operand z.
  SumOf sum_of;
};

// How quantised or packed operands stand for their values. Each flag adds its buffers to the call.
struct Encoding {
  bool a_scale;
  bool a_zero_point;
  bool quantize_a;  // Each row of a float a is first quantised to int8.
  bool b_scale;
  bool b_zero_point;
  bool packed;
  DType b_dtype;    // Of its elements, also where its buffer holds words.
  bool requantize;  // With a multiplier, an exponent and a zero point, to [lo, hi].
  int32_t lo;
  int32_t hi;
};

// Hints change the speed and never the meaning.
struct Hints {
  std::optional<int32_t> sm_count;
  bool split_accumulator = true;
  bool autotune = false;
  // The sizes of an average group.
  std::optional<int32_t> avg_m;
  std::optional<int32_t> avg_n;
  std::optional<int32_t> avg_k;
};

// Each tensor labels its axes, as in einsum. A label in a and b but not in out is summed over.
using Labels = std::span<const int32_t>;

// A tensor anywhere inside a vector, in elements.
struct View {
  int64_t offset;
  std::span<const int64_t> shape;
  std::span<const int64_t> strides;
  bool in_out;  // It lies in the result's vector, and has no operand of its own.
};

// What BLAS has and layers lack. Each of the two flags adds a scalar to the operands.
struct Blas {
  bool alpha;
  bool beta;
  std::optional<View> a;
  std::optional<View> b;
  std::optional<View> residual;
  std::optional<View> out;  // The last operand is then the result's own vector.
};

struct Attributes {
  Labels a_axes;
  Labels b_axes;
  Labels out_axes;
  // The optional tensors are present exactly when their labels are.
  std::optional<Labels> bias_axes;
  std::optional<Labels> residual_axes;
  std::optional<Labels> z_axes;
  std::optional<Labels> sum_axes;
  std::optional<Labels> sizes_axes;  // The last is the axis of the groups.
  std::optional<Labels> start_axes;
  std::optional<Labels> a_params_axes;
  std::optional<Labels> b_params_axes;  // Also those of the requantisation.
  std::optional<int32_t> ragged_axis;
  std::optional<Encoding> encoding;
  std::optional<Blas> blas;
  Epilogue epilogue{};
  bool allow_tf32 = false;
  Hints hints;
};

// A dense row-major array.
struct Buffer {
  std::byte* data;
  DType dtype;
  std::span<const int64_t> shape;
};

struct Call {
  Attributes attributes;
  // a, b..., bias..., residual, z..., parameters, sizes, start, alpha, beta, the vector of out
  std::vector<Buffer> operands;
  std::vector<Buffer> results;  // out..., aux..., sum...
};

// The caller's mistake, as opposed to a failure of the device.
class InvalidCall : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace jax_gemm
