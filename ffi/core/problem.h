// A validated call in the form that every back end runs: sizes and strides, with no labels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/call.h"
#include "core/portability.h"

namespace jax_gemm {

// The tensors that have strides of their own. Gate and up share theirs, and aux shares out's.
enum Slot : uint8_t { kA, kB, kOut, kBias, kResidual, kZ, kSum, kSlots };

// One offset or stride per slot, in elements.
struct Offsets {
  int64_t of[kSlots];

  JG_INLINE constexpr int64_t operator[](Slot slot) const { return of[slot]; }
};

struct Axis {
  int64_t size;
  Offsets stride;  // 0 for a tensor that lacks the axis.

  JG_INLINE constexpr Offsets Advance(Offsets at, int64_t steps) const {
    for (int slot = 0; slot < kSlots; ++slot) at.of[slot] += steps * stride.of[slot];
    return at;
  }
};

// Nested loops, outermost first, that are addressed by one flat index.
struct Loops {
  int rank;
  Axis axes[kMaxAxes];

  JG_INLINE constexpr int64_t size() const {
    int64_t size = 1;
    for (int i = 0; i < rank; ++i) size *= axes[i].size;
    return size;
  }

  JG_INLINE constexpr Offsets Advance(Offsets at, int64_t index) const {
    for (int i = rank - 1; i > 0; --i) {
      at = axes[i].Advance(at, index % axes[i].size);
      index /= axes[i].size;
    }
    return rank == 0 ? at : axes[0].Advance(at, index);
  }

  // The same for one slot.
  JG_INLINE constexpr int64_t Offset(Slot slot, int64_t index) const {
    int64_t offset = 0;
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
};

// For each index of `batch` and `folded`: out[m, n] = epilogue(sum over k of a[m, k] * b[k, n]).
struct Problem {
  Axis m;
  Axis n;
  Axis k;
  Loops outer_k;  // Summed axes that do not merge with k. They are the slower ones in the sum.
  Loops batch;
  Loops folded;  // Batch axes that SumOf::kOutput sums over, as it does over m.
  Tensors tensors;
  Epilogue epilogue;
  bool allow_tf32;
  Hints hints;

  JG_INLINE constexpr int64_t depth() const { return outer_k.size() * k.size; }
  JG_INLINE constexpr int products() const { return tensors.b[1].present ? 2 : 1; }
  JG_INLINE constexpr int outputs() const { return tensors.out[1].present ? 2 : 1; }
  JG_INLINE constexpr bool empty() const {
    return m.size == 0 || n.size == 0 || batch.size() == 0 || folded.size() == 0;
  }
  JG_INLINE constexpr bool sums_operand() const {
    return epilogue.sum_of == SumOf::kA || epilogue.sum_of == SumOf::kB;
  }
  // Whether anything but a conversion stands between the product and the result.
  JG_INLINE constexpr bool has_epilogue() const {
    return epilogue.activation != Activation::kNone || epilogue.gated || epilogue.aux ||
           epilogue.derivative || tensors.bias[0].present || tensors.residual.present;
  }
};

// Throws InvalidCall unless every access that the problem describes lies inside the call's buffers.
Problem MakeProblem(const Call& call);

// Whether Transpose keeps the meaning: gating and sums of the output treat m and n differently.
bool CanTranspose(const Problem& problem);

// Restates out = a b as out^T = b^T a^T. No data moves.
void Transpose(Problem& problem);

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
