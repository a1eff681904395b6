// A validated call in the form that every back end runs: sizes and strides, with no labels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/call.h"
#include "core/format.h"
#include "core/portability.h"
#include "core/steps.h"

namespace jax_gemm {

// The tensors that have strides of their own. Gate and up share theirs, aux shares out's, and so
// do the parameters of an operand among themselves.
enum Slot : uint8_t {
  kA,
  kB,
  kOut,
  kBias,
  kResidual,
  kZ,
  kSum,
  kSizes,
  kAParams,
  kBParams,
  kSlots
};

// One offset or stride per slot, in elements.
struct Offsets {
  int64_t of[kSlots];

  JG_INLINE constexpr int64_t operator[](Slot slot) const { return of[slot]; }
};

struct Axis {
  int64_t size;
  Offsets stride;  // 0 for a tensor that lacks the axis, or a view that repeats along it.

  JG_INLINE constexpr Offsets Advance(Offsets at, int64_t steps) const {
    for (int slot = 0; slot < kSlots; ++slot) at.of[slot] += steps * stride.of[slot];
    return at;
  }
};

inline constexpr Axis kUnitAxis{.size = 1, .stride = {}};

// Nested loops, outermost first, that are addressed by one flat index.
struct Loops {
  int rank;
  Axis axes[kMaxAxes];

  JG_INLINE constexpr int64_t size() const {
    int64_t size = 1;
    JG_NO_UNROLL
    for (int i = 0; i < rank; ++i) size *= axes[i].size;
    return size;
  }

  JG_INLINE constexpr Offsets Advance(Offsets at, int64_t index) const {
    JG_NO_UNROLL
    for (int i = rank - 1; i > 0; --i) {
      at = axes[i].Advance(at, index % axes[i].size);
      index /= axes[i].size;
    }
    return rank == 0 ? at : axes[0].Advance(at, index);
  }

  // The same for one slot.
  JG_INLINE constexpr int64_t Offset(Slot slot, int64_t index) const {
    int64_t offset = 0;
    JG_NO_UNROLL
    for (int i = rank - 1; i > 0; --i) {
      offset += index % axes[i].size * axes[i].stride[slot];
      index /= axes[i].size;
    }
    return rank == 0 ? 0 : offset + index * axes[0].stride[slot];
  }
};

struct Tensor {
  std::byte* data;
  DType dtype;
  bool present;  // An empty tensor is present, but may have no address.

  JG_INLINE constexpr std::byte* At(int64_t offset) const { return data + offset * SizeOf(dtype); }

  template <typename T>
  JG_INLINE T Get(int64_t offset) const {
    return reinterpret_cast<const T*>(data)[offset];
  }
};

// Index 0 of a pair is the gate, or the only part; index 1 is up.
struct Tensors {
  Tensor a;
  Tensor b[2];
  Tensor bias[2];
  Tensor residual;
  Tensor z[2];
  Tensor out[2];
  Tensor aux[2];
  Tensor sum[2];
  Tensor a_scale;
  Tensor a_zero_point;
  Tensor b_scale[2];
  Tensor b_zero_point[2];
  Tensor b_offset[2];
  Tensor b_outer_scale[2];  // OperandFormat::OuterAt finds a column in these two.
  Tensor b_outer_offset[2];
  Tensor multiplier;
  Tensor exponent;
  Tensor out_zero_point;
  Tensor alpha;
  Tensor beta;
};

// Which of Problem::m and Problem::k is cut into groups.
enum class Ragged : uint8_t { kNone, kM, kK };

// With ragged m, `axis` picks a group's b and bias, and rows outside every group are 0 in each
// result. With ragged k it picks a group's results, and such steps of k are left out. The sizes may
// differ along the batch loops and, with ragged k, along the outer ones of k.
struct Groups {
  Axis axis;
  const int32_t* sizes;
  const int32_t* start;  // If not null, the first row of the first group.
};

// Says which line of an operand stands at each position of the ragged axis, so that sorted rows
// need not be copied. That operand then has stride 0 along the ragged axis.
struct LineIndex {
  Indexed operand;
  int32_t lines;           // Those that the operand has.
  int64_t stride;          // From one of them to the next.
  const int32_t* entries;  // One run over the whole ragged axis for each set of sizes.

  JG_INLINE constexpr bool present() const { return operand != Indexed::kNeither; }
  JG_INLINE constexpr bool Serves(Slot slot) const {
    return operand == (slot == kA ? Indexed::kA : Indexed::kB);
  }
  // It stays in bounds whatever the entries are.
  JG_INLINE constexpr int32_t Line(int64_t entry) const {
    return Min(Max(entries[entry], 0), lines - 1);
  }
  JG_INLINE constexpr int64_t Offset(int64_t entry) const { return Line(entry) * stride; }
};

JG_BEGIN_EXHAUSTIVE

// For each index of `batch` and `folded`: out[m, n] = epilogue(sum over k of a[m, k] * b[k, n]).
struct Problem {
  Axis m;
  Axis n;
  Axis k;
  Loops outer_k;  // Summed axes that do not merge with k. They are the slower ones in the sum.
  Loops batch;
  Loops folded;  // Batch axes that SumOf::kOutput sums over, as it does over m.
  Groups groups;
  LineIndex index;
  Tensors tensors;
  Epilogue epilogue;
  Formats formats;
  Ragged ragged;
  bool allow_tf32;
  bool out_is_view;
  Hints hints;

  JG_INLINE constexpr int64_t depth() const { return outer_k.size() * k.size; }
  JG_INLINE constexpr int products() const { return tensors.b[1].present ? 2 : 1; }
  JG_INLINE constexpr int outputs() const { return tensors.out[1].present ? 2 : 1; }
  JG_INLINE constexpr bool empty() const {
    return m.size == 0 || n.size == 0 || batch.size() == 0 || folded.size() == 0 ||
           (ragged == Ragged::kK && groups.axis.size == 0);
  }
  JG_INLINE constexpr const Axis& ragged_axis() const { return ragged == Ragged::kM ? m : k; }
  // Where the groups whose sizes are at this offset begin, and where group g ends. Both stay in
  // bounds whatever the sizes are.
  JG_INLINE constexpr int64_t GroupsBegin(int64_t sizes_at) const {
    if (groups.start == nullptr) return 0;
    const int64_t start = groups.start[sizes_at / Max<int64_t>(groups.axis.size, 1)];
    return Min(Max<int64_t>(start, 0), ragged_axis().size);
  }
  JG_INLINE constexpr int64_t GroupEnd(int64_t sizes_at, int64_t g, int64_t begin) const {
    return Min(begin + Max(groups.sizes[sizes_at + g], 0), ragged_axis().size);
  }
  // The entry of the index for this position of the ragged axis.
  JG_INLINE constexpr int64_t EntryOf(int64_t sizes_at, int64_t position) const {
    return sizes_at / Max<int64_t>(groups.axis.size, 1) * ragged_axis().size + position;
  }
  JG_INLINE constexpr bool sums_operand() const {
    return epilogue.sum_of == SumOf::kA || epilogue.sum_of == SumOf::kB;
  }
  // Whether b is quantised or packed.
  JG_INLINE constexpr bool is_encoded() const { return !IsFloat(tensors.b[0].dtype) && !is_wide(); }
  // Whether a has a scale, or b's elements are integers or small floats.
  JG_INLINE constexpr bool is_quantized() const {
    return formats.a.has_scale() || !(IsFloat(formats.b.element) || IsWide(formats.b.element));
  }
  // Whether all its tensors are of one type: double or complex.
  JG_INLINE constexpr bool is_wide() const { return IsWide(tensors.a.dtype); }
  JG_INLINE constexpr bool has_scalars() const {
    return tensors.alpha.present || tensors.beta.present;
  }
  // Whether writing an element of out destroys that of the residual.
  JG_INLINE constexpr bool is_in_place() const {
    return tensors.residual.present && tensors.residual.data == tensors.out[0].data;
  }
  // Whether it multiplies and sums integers.
  JG_INLINE constexpr bool is_integer() const { return IsByte(formats.a.element); }
  // Whether a is quantised in b's blocks. Each block's sum of integers is then scaled by itself.
  JG_INLINE constexpr bool has_integer_blocks() const {
    return formats.a.has_blocks() && is_integer();
  }
  // Whether a is fp8, and comes with a scale for each of b's blocks.
  JG_INLINE constexpr bool has_fp8_blocks() const {
    return formats.a.has_blocks() && !is_integer();
  }
  // Whether b's scale applies to each element, and not to the finished sums.
  JG_INLINE constexpr bool dequantizes_b() const {
    return !is_integer() &&
           (formats.b.has_blocks() || formats.b.has_zero_point || formats.b.is_transposed);
  }
  // The axis that the words and blocks of an encoded b run along, and that of its panels.
  JG_INLINE constexpr const Axis& b_steps() const { return formats.b.is_transposed ? n : k; }
  JG_INLINE constexpr const Axis& b_columns() const { return formats.b.is_transposed ? k : n; }

  JG_INLINE constexpr bool uses(EpilogueStep step) const {
    // This stops compiling when Epilogue gains a field, which then has to belong to a step.
    const auto& [activation, clamp_lo, clamp_hi, gated, aux, derivative, sum_of] = epilogue;
    switch (step) {
      case EpilogueStep::kAlpha:
        return tensors.alpha.present;
      case EpilogueStep::kBias:
        return tensors.bias[0].present;
      case EpilogueStep::kAux:
        return aux;
      case EpilogueStep::kActivation:
        return activation != Activation::kNone;
      case EpilogueStep::kGate:
        return gated;
      case EpilogueStep::kDerivative:
        return derivative;
      case EpilogueStep::kResidual:
        return tensors.residual.present;
      case EpilogueStep::kBeta:
        return tensors.beta.present;
      case EpilogueStep::kSumOfOutput:
        return sum_of == SumOf::kOutput;
      case EpilogueStep::kSumOfOperand:
        return sums_operand();
      case EpilogueStep::kCount:
        break;
    }
    return false;
  }
  // For a constant set, this tests only the steps in it.
  JG_INLINE constexpr bool uses_any(EpilogueSteps among) const {
    JG_UNROLL
    for (int i = 0; i < kEpilogueSteps; ++i) {
      const auto step = static_cast<EpilogueStep>(i);
      if (among.Has(step) && uses(step)) return true;
    }
    return false;
  }
  // Whether anything but a conversion stands between the product and the result. Sums do not.
  JG_INLINE constexpr bool has_epilogue() const {
    JG_UNROLL
    for (int i = 0; i < kEpilogueSteps; ++i) {
      const auto step = static_cast<EpilogueStep>(i);
      const bool is_sum = step == EpilogueStep::kSumOfOutput || step == EpilogueStep::kSumOfOperand;
      if (!is_sum && uses(step)) return true;
    }
    return false;
  }
};

JG_END_EXHAUSTIVE

// Throws InvalidCall unless every access that the problem describes lies inside the call's buffers.
Problem MakeProblem(const Call& call);

// Moves the start of every tensor by the offset of its slot. That of packed parameters must lead to
// the start of a panel.
void ShiftTensors(Problem& problem, const Offsets& at);

// Whether Transpose keeps the meaning. Gating, ragged m, encodings and sums of the output treat m
// and n differently. For complex numbers, it would change the order of the sum.
bool CanTranspose(const Problem& problem);

// Restates out = a b as out^T = b^T a^T. No data moves.
void Transpose(Problem& problem);

// The sizes of an average group: the hints, or else what the shapes suggest. None exceeds its axis,
// so hints that were given for a whole array shrink to a shard of it.
struct AverageGroup {
  int64_t m;
  int64_t n;
  int64_t k;
};

AverageGroup Average(const Problem& problem);

// The number of elements in each part of the sum result.
int64_t SumSize(const Problem& problem);

// Whether batch index `index` is the one that computes its sum of an operand. Several indices share
// a sum when that operand is broadcast.
JG_INLINE constexpr bool OwnsOperandSum(const Loops& batch, int64_t index) {
  for (int i = batch.rank - 1; i >= 0; --i) {
    if (batch.axes[i].stride[kSum] == 0 && index % batch.axes[i].size != 0) return false;
    index /= batch.axes[i].size;
  }
  return true;
}

}  // namespace jax_gemm
