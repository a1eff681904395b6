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
#include <vector>

#include "core/dtype.h"
#include "core/format.h"
#include "core/portability.h"

namespace jax_gemm {

inline constexpr int32_t kSchemaVersion = 1;

// Axis labels lie in [0, kMaxAxes).
inline constexpr int kMaxAxes = 16;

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

// The operand of a grouped product whose ragged axis is read through an index.
enum class Indexed : int32_t { kNeither = 0, kA = 1, kB = 2 };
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
// Validation restates this as Formats, which is what the back ends read.
struct Encoding {
  bool a_scale;
  bool a_zero_point;
  bool quantize_a;  // Each row of a float a is first quantised to int8, in b's blocks if any.
  bool b_scale;
  bool b_zero_point;
  bool packed;
  DType b_dtype;    // Of its elements, also where its buffer holds words.
  bool requantize;  // With a multiplier, an exponent and a zero point, to [lo, hi].
  int32_t lo;
  int32_t hi;
  // A call may leave out the rest. Only a packed b with blocks has the next five.
  bool b_offset = false;
  bool b_outer_scale = false;
  bool b_outer_offset = false;
  int32_t b_block = 0;  // In steps of K. If it is 0, the parameters cut K into equal blocks.
  int32_t b_outer_block = 0;
  // The label of the axis that b's words and blocks run along, if that is not the one summed over.
  std::optional<int32_t> b_steps_axis = std::nullopt;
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
  Indexed indexed = Indexed::kNeither;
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
  // a, b..., bias..., residual, z..., parameters, sizes, start, index, alpha, beta, out's vector
  std::vector<Buffer> operands;
  std::vector<Buffer> results;  // out..., aux..., sum...
};

// The caller's mistake, as opposed to a failure of the device.
class InvalidCall : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace jax_gemm
