// Which tensors a kernel can move with wide loads and stores.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/problem.h"

namespace jax_gemm::cuda {

// The widest access of a thread, and the unit of the copy engine.
inline constexpr int kChunkBytes = 16;

// Whether the tensor can be moved `width` elements at a time along `inner`, one of the problem's
// own axes.
inline bool MovesInRuns(const Problem& problem, const Tensor& tensor, Slot slot, const Axis& inner,
                        int64_t width) {
  if (!tensor.present) return true;
  const auto keeps_alignment = [&](const Axis& axis) { return axis.stride[slot] % width == 0; };
  for (const Axis* axis : {&problem.m, &problem.n, &problem.k, &problem.groups.axis}) {
    if (axis != &inner && !keeps_alignment(*axis)) return false;
  }
  const bool is_indexed = (slot == kA || slot == kB) && problem.index.Serves(slot);
  if (is_indexed && problem.index.stride % width != 0) return false;
  for (const Loops* loops : {&problem.batch, &problem.outer_k, &problem.folded}) {
    if (!std::all_of(loops->axes, loops->axes + loops->rank, keeps_alignment)) return false;
  }
  return inner.stride[slot] == 1 && inner.size % width == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % (width * SizeOf(tensor.dtype)) == 0;
}

// The same along n, for every tensor that the epilogue reads or writes.
inline bool EpilogueMovesInRuns(const Problem& problem, int64_t width) {
  const Tensors& t = problem.tensors;
  const auto fit = [&](std::span<const Tensor> parts, Slot slot) {
    return std::ranges::all_of(parts, [&](const Tensor& part) {
      return MovesInRuns(problem, part, slot, problem.n, width);
    });
  };
  return fit(t.out, kOut) && fit(t.aux, kOut) && fit(t.bias, kBias) && fit(t.z, kZ) &&
         fit({&t.residual, 1}, kResidual);
}

}  // namespace jax_gemm::cuda
